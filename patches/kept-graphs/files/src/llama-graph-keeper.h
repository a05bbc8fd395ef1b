#pragma once

#include "ggml-cpp.h"
#include "llama-graph.h"

#include <list>
#include <vector>

// keeps a graph for each small shape of ubatch, so that drafts of changing length build none again
//
// only one graph runs at a time, so all of them lie in the compute buffers of the context's scheduler. what a kept graph
// takes is its nodes on the host, and whatever a backend has captured of it
//
// a scheduler that never allocates holds each graph's splits. they change places with those of the context's scheduler
// for as long as that graph is the current one
class llama_graph_keeper {
  public:
    static constexpr uint32_t N_GRAPHS = 16;
    static constexpr uint32_t N_TOKENS = 64;

    // starts again for a new scheduler
    void init(ggml_backend_sched_t sched, llm_arch arch, bool enabled);

    // returns the result to use for a ubatch, which is `usual` if its graph is not one to keep
    // `active` is the result whose graph the scheduler has, or null, both before and after
    llm_graph_result * select(const llama_ubatch & ubatch, uint32_t n_outputs, llm_graph_result * usual,
                              llm_graph_result *& active);

    // call once a new graph is allocated
    void built(llm_graph_result & res);

    // an allowance for the device memory in which a backend captures its share of the kept graphs, if each has n_nodes
    size_t get_captured_size(ggml_backend_t backend, size_t n_nodes) const;

  private:
    struct graph {
        std::vector<int64_t> shape; // empty for the usual results

        llm_graph_result_ptr   res;
        ggml_backend_sched_ptr holder;

        llm_graph_result * active = nullptr;

        // where the inputs of its samplers lie
        std::vector<std::pair<ggml_backend_buffer_t, void *>> inputs;
    };

    ggml_backend_sched_t sched = nullptr;

    bool enabled       = false;
    bool embd_is_media = false;

    graph others;

    std::list<graph> kept; // the latest first

    graph * current = &others;

    // of the compute buffers, when the graphs were allocated
    std::vector<size_t> sizes;

    // a sampler writes to the input tensors of the graph that was built last, so those are pointed at the current one's
    graph * bound = nullptr;

    std::vector<ggml_tensor *> bound_inputs;

    void forget();

    graph * find(const llama_ubatch & ubatch, uint32_t n_outputs, int64_t max_nodes);
};
