// no kernel here is new. each of the usual ones keeps a token's sums apart from the other tokens', so it is enough to
// choose the same one, with the same block, for any number of tokens

#include "same-bits.cuh"

#include "mmq-few.cuh"
#include "mmvf.cuh"
#include "mmvq.cuh"

// up to this many columns, MMVQ shares a row among as many warps as for one
static constexpr int64_t MMVQ_SAME_WARPS = 4;

// n slices of dimension d, from i on
static ggml_tensor same_bits_slice(const ggml_tensor * t, int d, int64_t i, int64_t n) {
    ggml_tensor res = *t;

    res.ne[d] = std::min(n, t->ne[d] - i);
    res.data  = (char *) t->data + i * t->nb[d];

    return res;
}

static bool same_bits_takes_few(const ggml_tensor * src0, const ggml_tensor * src1, int cc) {
    ggml_tensor wide = *src1;

    wide.ne[1] = GGML_FEW_TOKENS;

    return ggml_cuda_should_use_mmq_few(src0, &wide, nullptr, cc);
}

bool ggml_cuda_same_bits_mul_mat(ggml_backend_cuda_context & ctx, const ggml_tensor * src0, const ggml_tensor * src1,
                                 ggml_tensor * dst) {
    if (!(dst->flags & GGML_TENSOR_FLAG_SAME_BITS) || src1->ne[1] > GGML_FEW_TOKENS) {
        return false;
    }

    const auto & info = ggml_cuda_info().devices[ctx.device];

    if (ggml_cuda_should_use_mmvf(src0, info.cc, info.warp_size, 1)) {
        ggml_cuda_mul_mat_vec_f(ctx, src0, src1, nullptr, dst);
    } else if (same_bits_takes_few(src0, src1, info.cc)) {
        ggml_cuda_mul_mat_q_few(ctx, src0, src1, nullptr, dst);
    } else if (ggml_is_quantized(src0->type)) {
        for (int64_t i = 0; i < src1->ne[1]; i += MMVQ_SAME_WARPS) {
            ggml_tensor x = same_bits_slice(src1, 1, i, MMVQ_SAME_WARPS);
            ggml_tensor y = same_bits_slice(dst, 1, i, MMVQ_SAME_WARPS);

            ggml_cuda_mul_mat_vec_q(ctx, src0, &x, nullptr, &y);
        }
    } else {
        return false;
    }

    return true;
}

bool ggml_cuda_same_bits_mul_mat_id(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_tensor * src0 = dst->src[0];

    if (!(dst->flags & GGML_TENSOR_FLAG_SAME_BITS) || dst->ne[2] > GGML_FEW_TOKENS || !ggml_is_quantized(src0->type) ||
        dst->src[1]->type != GGML_TYPE_F32) {
        return false;
    }

    const int64_t n_max = get_mmvq_mmid_max_batch(src0->type, ggml_cuda_info().devices[ctx.device].cc);

    for (int64_t i = 0; i < dst->ne[2]; i += n_max) {
        ggml_tensor x   = same_bits_slice(dst->src[1], 2, i, n_max);
        ggml_tensor ids = same_bits_slice(dst->src[2], 1, i, n_max);
        ggml_tensor y   = same_bits_slice(dst, 2, i, n_max);

        ggml_cuda_mul_mat_vec_q(ctx, src0, &x, &ids, &y);
    }

    return true;
}

bool ggml_cuda_same_bits_may_fuse(int device, const ggml_tensor * node) {
    if (!(node->flags & GGML_TENSOR_FLAG_SAME_BITS) || node->op != GGML_OP_MUL_MAT_ID) {
        return !(node->flags & GGML_TENSOR_FLAG_SAME_BITS) || node->op != GGML_OP_MUL_MAT;
    }

    // the experts' gate and up are fused for any number of tokens that MMVQ takes
    const int cc = ggml_cuda_info().devices[device].cc;

    const ggml_tensor * src0 = node->src[0];

    ggml_tensor ids = *node->src[2];

    ids.ne[1] = GGML_FEW_TOKENS;

    return node->src[1]->ne[1] == 1 && ggml_is_quantized(src0->type) &&
           get_mmvq_mmid_max_batch(src0->type, cc) >= GGML_FEW_TOKENS &&
           !ggml_cuda_should_use_mmq_few(src0, node->src[1], &ids, cc);
}

enum ggml_few_tokens ggml_cuda_few_tokens(int device, const ggml_tensor * weights) {
    const int cc = ggml_cuda_info().devices[device].cc;

    // before Ampere, a tile of attention is too narrow for all tokens, and MMVQ has other blocks
    if (!ampere_mma_available(cc)) {
        return GGML_FEW_TOKENS_NONE;
    }

    // only its shape and its alignment are asked
    const ggml_tensor x = {};

    return same_bits_takes_few(weights, &x, cc) ? GGML_FEW_TOKENS_FAST : GGML_FEW_TOKENS_SLOW;
}
