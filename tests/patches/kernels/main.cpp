// Holds the kernels of the same bits to their promise where Python cannot load them, as under an emulator.
//
//   main                       checks every format and attention, and prints a line for each
//   main TYPE COLUMNS SAME N   repeats one product N times, so that its instructions can be counted

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"
#include "ggml-same-bits.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

using floats = std::vector<float>;

static ggml_backend_t backend;
static ggml_context * ctx;
static std::mt19937   rng;

static floats draw(size_t n) {
    floats res(n);
    std::generate(res.begin(), res.end(), [] { return (int) (rng() % 255) - 127; });
    return res;
}

static ggml_tensor * over(void * data, ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2 = 1) {
    ggml_tensor * res = ggml_new_tensor_3d(ctx, type, ne0, ne1, ne2);
    res->data         = data;
    return res;
}

static floats compute(ggml_tensor * node, int threads, bool same_bits = true) {
    floats res(ggml_nelements(node), NAN);
    node->data = res.data();
    node->flags |= same_bits * GGML_TENSOR_FLAG_SAME_BITS;
    ggml_cgraph * graph = ggml_new_graph_custom(ctx, 16, false);
    ggml_build_forward_expand(graph, node);
    ggml_backend_cpu_set_n_threads(backend, threads);
    ggml_backend_graph_compute(backend, graph);
    return res;
}

static bool ends_alike(const floats & part, const floats & all) {
    return memcmp(part.data(), all.data() + all.size() - part.size(), part.size() * sizeof(float)) == 0;
}

struct matrix {
    ggml_tensor * tensor;
    floats        values;

    // each block is drawn from random bytes until its values are moderate
    matrix(ggml_type type, int width, int height, bool repacked) : values(width * height) {
        const int64_t n = ggml_blck_size(type), size = ggml_type_size(type);

        std::vector<char> data(values.size() / n * size);

        for (size_t i = 0; i < values.size() / n; ++i) {
            float * y = &values[i * n];
            for (float top = 0; !(top > 1e-2f && top < 1e2f);) {
                std::generate_n(&data[i * size], size, [] { return rng() % 255 + 129; }); // no quantizer writes -128
                type == GGML_TYPE_F32 ? (void) memcpy(y, &data[i * size], size)
                                      : ggml_get_type_traits(type)->to_float(&data[i * size], y, n);
                top = std::accumulate(y, y + n, 0.0f, [](float sum, float x) { return sum + fabsf(x); }) / n;
            }
        }

        ggml_backend_dev_t dev   = ggml_backend_get_device(backend);
        const auto         extra = (ggml_backend_dev_get_extra_bufts_t) ggml_backend_reg_get_proc_address(
            ggml_backend_dev_backend_reg(dev), "ggml_backend_dev_get_extra_bufts");

        ggml_context * own = ggml_init({ 1024, nullptr, true });

        tensor = ggml_new_tensor_2d(own, type, width, height);
        ggml_backend_alloc_ctx_tensors_from_buft(own, repacked ? extra(dev)[0] : ggml_backend_cpu_buffer_type());

        if (repacked && !tensor->extra) {
            tensor = nullptr;
        } else {
            ggml_backend_tensor_set(tensor, data.data(), 0, data.size());
        }
    }

    // by the last n columns
    floats multiply(floats & columns, int n, int threads, bool same_bits = true) const {
        ggml_tensor * x = over(&columns[columns.size() - n * tensor->ne[0]], GGML_TYPE_F32, tensor->ne[0], n);
        return compute(ggml_mul_mat(ctx, tensor, x), threads, same_bits);
    }
};

static void check_product(ggml_type type, bool repacked, int height) {
    const int    width = 512 + (ggml_blck_size(type) < 256 ? ggml_blck_size(type) : 0), n_all = 67;
    const matrix m(type, width, height, repacked);

    if (!m.tensor) {
        return;
    }

    // these are quantized without loss, and the first two make the largest sums
    floats columns = draw(width * n_all);
    for (int i = 0; i < width * n_all; ++i) {
        columns[i] = i < width || i % 32 == 0 ? 127 : i < 2 * width ? -127 : columns[i];
    }

    const floats all = m.multiply(columns, n_all, 1);

    bool right = true, same = true;

    for (int i = 0; i < n_all * height; ++i) {
        double sum = 0, size = 0;
        for (int k = 0; k < width; ++k) {
            const double term = (double) m.values[i % height * width + k] * columns[i / height * width + k];
            sum += term;
            size += fabs(term);
        }
        right &= fabs(all[i] - sum) <= 1e-6 * size;
    }
    for (const int n : { 1, 2, 3, 7, 64 }) {
        same &= ends_alike(m.multiply(columns, n, 1 + n % 3), all);
    }

    const auto is_tuned = (ggml_backend_same_bits_is_tuned_t) ggml_backend_reg_get_proc_address(
        ggml_backend_cpu_reg(), "ggml_backend_same_bits_is_tuned");

    printf("%s%s %d %d %d\n", ggml_type_name(type), repacked ? "-repacked" : "", right, same, is_tuned(m.tensor));
}

static void check_attention(ggml_type type) {
    const int width = 96, heads = 4, n_cells = 2 * GGML_SAME_BITS_SPAN + 5, n_all = 9;

    floats q = draw(width * heads * n_all), cells = draw(width * n_cells);

    std::vector<char> data(ggml_row_size(type, cells.size()));
    ggml_quantize_chunk(type, cells.data(), data.data(), 0, n_cells, width, nullptr);
    ggml_get_type_traits(type)->to_float(data.data(), cells.data(), cells.size());

    std::vector<int32_t> order(n_cells), spans = { 3, GGML_SAME_BITS_SPAN, 2 * GGML_SAME_BITS_SPAN, n_cells };
    std::iota(order.begin(), order.end(), 0);

    const auto seen = [&](int token) { return n_cells - n_all + token + 1; };

    std::vector<ggml_fp16_t> mask(n_cells * n_all);
    for (size_t i = 0; i < mask.size(); ++i) {
        mask[i] = ggml_fp32_to_fp16((int) i % n_cells < seen(i / n_cells) ? 0 : -INFINITY);
    }

    const auto attend = [&](int n, int threads) {
        ggml_tensor * x  = over(&q[(n_all - n) * heads * width], GGML_TYPE_F32, width, heads, n);
        ggml_tensor * kv = over(data.data(), type, width, n_cells);
        ggml_tensor * op = ggml_flash_attn_ext(ctx, ggml_permute(ctx, x, 0, 2, 1, 3), kv, kv,
                                               over(&mask[(n_all - n) * n_cells], GGML_TYPE_F16, n_cells, n), 1e-4f, 0, 0);

        op->src[GGML_SAME_BITS_SRC_ORDER] = over(order.data(), GGML_TYPE_I32, n_cells, 1);
        op->src[GGML_SAME_BITS_SRC_SPANS] = over(spans.data(), GGML_TYPE_I32, n_cells + 1, 1);

        return compute(op, threads);
    };

    const floats all = attend(n_all, 1);

    bool right = true;

    for (int r = 0; r < heads * n_all; ++r) {
        std::vector<double> sums(width + 1);
        for (int c = 0; c < seen(r / heads); ++c) {
            const double weight = exp(1e-4 * std::inner_product(&q[r * width], &q[r * width] + width, &cells[c * width], 0.0));
            for (int i = 0; i <= width; ++i) {
                sums[i] += weight * (i < width ? cells[c * width + i] : 1);
            }
        }
        for (int i = 0; i < width; ++i) {
            right &= fabs(all[r * width + i] - sums[i] / sums[width]) < 2e-3;
        }
    }

    const bool same = ends_alike(attend(1, 1), all) && ends_alike(attend(1, 3), all) && ends_alike(attend(7, 8), all);

    printf("attention-%s %d %d 1\n", ggml_type_name(type), right, same);
}

int main(int argc, char ** argv) {
    ggml_log_set([](ggml_log_level, const char *, void *) {}, nullptr);

    backend = ggml_backend_cpu_init();
    ctx     = ggml_init({ 64 << 20, nullptr, true });

    for (int i = 0; i < GGML_TYPE_COUNT; ++i) {
        const ggml_type type = (ggml_type) i;

        if (!ggml_blck_size(type) || !ggml_get_type_traits_cpu(type)->vec_dot) {
            continue;
        }

        if (argc == 1) {
            check_product(type, false, 37);
            check_product(type, true, 40);
            check_product(type, true, 36);
        } else if (strcmp(argv[1], ggml_type_name(type)) == 0) {
            const matrix repacked(type, 1024, 128, true);
            const matrix m = repacked.tensor ? repacked : matrix(type, 1024, 128, false);

            floats columns = draw(1024 * atoi(argv[2]));

            for (int k = 0; k < atoi(argv[4]); ++k) {
                m.multiply(columns, atoi(argv[2]), 1, atoi(argv[3]));
            }
        }
    }

    for (const ggml_type type : { GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0, GGML_TYPE_BF16 }) {
        argc == 1 ? check_attention(type) : (void) 0;
    }
}
