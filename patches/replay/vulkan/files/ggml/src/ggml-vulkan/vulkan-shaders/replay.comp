#version 450

#extension GL_EXT_control_flow_attributes : require
#if USE_SUBGROUP_CLUSTERED
#extension GL_KHR_shader_subgroup_clustered : require
#endif

// the op of ggml-replay.h
//
// a workgroup has ROWS rows of one head's state in registers, with LANES invocations for each. it takes the steps of its
// sequence in runs: a few invocations look up where the inputs of a run lie, all fetch them into shared memory, and then
// no step waits for global memory

#define LANES   8
#define ROWS    16
#define THREADS (LANES*ROWS)

// a row that is narrower is filled up with zeros
layout(constant_id = 0) const uint COLS = 128;

// so many that a run fits in the 16 KiB of shared memory that any device has
layout(constant_id = 1) const uint STEPS = 8;

const uint NQ = COLS/4;   // vectors in a row
const uint NV = NQ/LANES; // in a lane

layout(local_size_x = THREADS, local_size_y = 1, local_size_z = 1) in;

layout(push_constant) uniform Layout {
    uint is_delta;
    uint n_col;
    uint n_row;
    uint n_head;
    uint n_head_k;
    uint n_decay;
    uint n_tokens;
    uint n_seqs;
    uint n_logged;
    uint n_plan;
    uint n_tail;
    uint pad_row;
    uvec4 nb[5];
};

layout(binding = 0)           buffer States { float states[]; };
layout(binding = 1) readonly  buffer Log    { float logged[]; };
layout(binding = 2) readonly  buffer Rows   { int   rows[];   };
layout(binding = 3) readonly  buffer Plan   { int   plan[];   };
layout(binding = 4) readonly  buffer In0    { float in_q[];   };
layout(binding = 5) readonly  buffer In1    { float in_k[];   };
layout(binding = 6) readonly  buffer In2    { float in_v[];   };
layout(binding = 7) readonly  buffer In3    { float in_g[];   }; // or dt
layout(binding = 8) readonly  buffer In4    { float in_b[];   }; // or A
layout(binding = 9) writeonly buffer Dst    { float dst[];    };

struct Step {
    int token; // negative for a row of the log
    int load;  // the state to start from, or -1
    int store; // the state to write afterwards, or -1

    // where the head's inputs start, in their own buffers or in the log
    uint k;
    uint v;
    uint g;
    uint beta;
};

shared Step steps[STEPS];
shared uint padded[3];

shared vec4 ks[STEPS*NQ];
shared vec4 qs[STEPS*NQ];
shared vec4 ds[STEPS*NQ]; // KDA's decays

shared float vs[STEPS*ROWS];
shared float gs[STEPS*ROWS]; // the decay of a whole row
shared float bs[STEPS*ROWS]; // beta, or the step size

#if USE_SUBGROUP_CLUSTERED
float row_sum(float x) {
    return subgroupClusteredAdd(x, LANES);
}
#else
shared float partial[THREADS];

// every invocation of a workgroup runs the same steps, so all of them get here together
float row_sum(float x) {
    partial[gl_LocalInvocationID.x] = x;
    barrier();

    float sum = 0.0;
    [[unroll]] for (uint i = 0; i < LANES; ++i) {
        sum += partial[gl_LocalInvocationID.x/LANES*LANES + i];
    }
    barrier();

    return sum;
}
#endif

// the index of a head of a new token in an input
uint at(uint f, uint head, uint token) {
    return nb[f].x + head*nb[f].y + token*nb[f].z + gl_WorkGroupID.z*nb[f].w;
}

vec4 s[NV];

// i is where the invocation's row starts
void load(uint i, uint lane) {
    [[unroll]] for (uint r = 0; r < NV; ++r) {
        [[unroll]] for (uint j = 0; j < 4; ++j) {
            const uint c = 4*(r*LANES + lane) + j;

            s[r][j] = c < n_col ? states[i + c] : 0.0;
        }
    }
}

void main() {
    const uint tid  = gl_LocalInvocationID.x;
    const uint lane = tid % LANES;
    const uint head = gl_WorkGroupID.y;
    const uint seq  = gl_WorkGroupID.z;

    const bool delta = is_delta != 0;
    const bool kda   = delta && n_decay > 1;

    // the heads of Mamba-1 have one row each, and are run as the rows of one head
    const bool row_heads = !delta && n_decay > 1;

    const uint n_rows       = n_row*n_head;
    const uint n_group_rows = row_heads ? n_head : n_row;
    const uint head_k       = delta ? head % n_head_k : head/(n_head/n_head_k);

    // an invocation past the last row repeats it, and writes nothing
    const bool is_real = gl_WorkGroupID.x*ROWS + tid/LANES < n_group_rows;

    const uint row = min(gl_WorkGroupID.x*ROWS + tid/LANES, n_group_rows - 1);
    const uint ir  = head*n_group_rows + row;

    // where the fields start in a row of the log, and its width
    const uint offs_v = n_col*n_head_k;
    const uint offs_g = offs_v + n_rows;
    const uint offs_b = offs_g + (delta ? n_decay : 1)*n_head;
    const uint width  = offs_b + (delta ? n_head : 0);

    const uint ip   = seq*n_plan;
    const uint end0 = plan[ip];
    const uint end1 = end0 + (n_plan > 3 ? plan[ip + 3] : 0);
    const uint end2 = end1 + (n_plan > 6 ? plan[ip + 6] : 0);

    if (tid < 3) {
        padded[tid] = 0;
    }
    barrier();

    for (uint i = tid; i < n_logged; i += THREADS) {
        if (rows[seq*n_logged + i] == pad_row) {
            atomicMax(padded[uint(i >= end0) + uint(i >= end1)], i + 1);
        }
    }
    barrier();

    // the first step of each pass that does something. those steps are numbered from 0
    const uvec3 firsts = max(uvec3(padded[0], padded[1], padded[2]), uvec3(0, end0, end1));
    const uvec3 ends   = uvec3(end0, end1, end2);

    const uint n0 = end0 - firsts.x;
    const uint n1 = n0 + end1 - firsts.y;
    const uint n2 = n1 + end2 - firsts.z;

    // the state that s is equal to where a pass starts
    int held = plan[ip + (n0 > 0 ? 1 : n1 > 0 ? 4 : 7)];

    load((held*n_rows + ir)*n_col, lane);

    for (uint j0 = 0; j0 < n2; j0 += STEPS) {
        const uint n = min(STEPS, n2 - j0);

        barrier();

        if (tid < n) {
            const uint j = j0 + tid;
            const uint p = uint(j >= n0) + uint(j >= n1);
            const uint i = firsts[p] + j - uvec3(0, n0, n1)[p];

            const bool is_new = i >= n_logged;
            const uint token  = i - n_logged;
            const uint from   = is_new ? 0 : rows[seq*n_logged + i]*width;

            steps[tid] = Step(
                int(token),
                i     == firsts[p] ? plan[ip + 3*p + 1] : -1,
                i + 1 == ends[p]   ? plan[ip + 3*p + 2] : -1,
                is_new ? at(1, head_k, token) : from + head_k*n_col,
                is_new ? at(2, head,   token) : from + offs_v + head*n_row,
                is_new ? (delta ? at(3, head, token) : at(3, 0, token) + head) : from + offs_g + (delta ? head*n_decay : head),
                is_new ? at(4, head,   token) : from + offs_b + head);
        }
        barrier();

        for (uint e = tid; e < n*NQ; e += THREADS) {
            const Step now = steps[e/NQ];

            vec4 k = vec4(0.0);
            vec4 q = vec4(0.0);
            vec4 g = vec4(0.0);

            [[unroll]] for (uint j = 0; j < 4; ++j) {
                const uint c = 4*(e % NQ) + j;

                if (c < n_col && now.token >= 0) {
                    k[j] = in_k[now.k + c];
                    q[j] = in_q[at(0, head_k, now.token) + c];
                    g[j] = kda ? in_g[now.g + c] : 0.0;
                } else if (c < n_col) {
                    k[j] = logged[now.k + c];
                    g[j] = kda ? logged[now.g + c] : 0.0;
                }
            }

            ks[e] = k;
            qs[e] = q;

            if (kda) {
                ds[e] = exp(g);
            }
        }

        for (uint e = tid; e < n*ROWS; e += THREADS) {
            const Step now = steps[e/ROWS];

            const uint r  = min(gl_WorkGroupID.x*ROWS + e % ROWS, n_group_rows - 1);
            const uint ig = now.g + (row_heads ? r : 0);

            const float g = now.token >= 0 ? in_g[ig] : logged[ig];
            const float b = delta ? (now.token >= 0 ? in_b[now.beta] : logged[now.beta]) : (g > 20.0 ? g : log(1.0 + exp(g)));

            vs[e] = now.token >= 0 ? in_v[now.v + r] : logged[now.v + r];
            gs[e] = exp(delta ? g : b*in_b[nb[4].x + head*nb[4].y]);
            bs[e] = b;
        }
        barrier();

        for (uint t = 0; t < n; ++t) {
            if (steps[t].load >= 0 && steps[t].load != held) {
                load((steps[t].load*n_rows + ir)*n_col, lane);
            }

            const uint  e = t*ROWS + tid/LANES;
            const float b = bs[e];

            vec4 k[NV];
            vec4 sum = vec4(0.0);

            [[unroll]] for (uint r = 0; r < NV; ++r) {
                const uint iq = r*LANES + lane;

                vec4 decay = kda ? ds[t*NQ + iq] : vec4(gs[e]);

                if (row_heads) {
                    [[unroll]] for (uint j = 0; j < 4; ++j) {
                        decay[j] = 4*iq + j < n_col ? exp(b*in_b[nb[4].x + row*nb[4].y + 4*iq + j]) : 0.0;
                    }
                }

                k[r]  = ks[t*NQ + iq];
                s[r] *= decay;
                sum  += s[r]*k[r];
            }

            const float update = (delta ? vs[e] - row_sum(sum.x + sum.y + sum.z + sum.w) : vs[e])*b;

            [[unroll]] for (uint r = 0; r < NV; ++r) {
                s[r] += k[r]*update;
            }

            if (steps[t].token >= 0) {
                sum = vec4(0.0);

                [[unroll]] for (uint r = 0; r < NV; ++r) {
                    sum += s[r]*qs[t*NQ + r*LANES + lane];
                }

                const float y = row_sum(sum.x + sum.y + sum.z + sum.w);

                if (is_real && lane == 0) {
                    dst[(seq*n_tokens + steps[t].token)*n_rows + ir] = delta ? y*inversesqrt(float(n_col)) : y;
                }
            }

            held = steps[t].store;

            if (is_real && held >= 0) {
                [[unroll]] for (uint r = 0; r < NV; ++r) {
                    [[unroll]] for (uint j = 0; j < 4; ++j) {
                        const uint c = 4*(r*LANES + lane) + j;

                        if (c < n_col) {
                            states[(held*n_rows + ir)*n_col + c] = s[r][j];
                        }
                    }
                }
            }
        }
    }

    // all invocations of a sequence share out its rows for the log
    for (uint e = (head*gl_NumWorkGroups.x + gl_WorkGroupID.x)*THREADS + tid; e < n_tail*width; e += gl_NumWorkGroups.x*gl_NumWorkGroups.y*THREADS) {
        const uint token = n_tokens - n_tail + e/width;
        const uint c     = e % width;

        float x;

        if (c < offs_v) {
            x = in_k[at(1, c/n_col, token) + c % n_col];
        } else if (c < offs_g) {
            x = in_v[at(2, (c - offs_v)/n_row, token) + (c - offs_v) % n_row];
        } else if (c < offs_b) {
            x = delta ? in_g[at(3, (c - offs_g)/n_decay, token) + (c - offs_g) % n_decay] : in_g[at(3, 0, token) + c - offs_g];
        } else {
            x = in_b[at(4, c - offs_b, token)];
        }

        dst[n_seqs*n_tokens*n_rows + seq*n_tail*width + e] = x;
    }
}
