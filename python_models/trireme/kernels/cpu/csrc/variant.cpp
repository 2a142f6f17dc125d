// All the kernels for one instruction set, which the build names in VARIANT.
#include "all_reduce.h"
#include "attention.h"
#include "concatenate.h"
#include "convolution.h"
#include "delta_rule.h"
#include "embed.h"
#include "experts.h"
#include "group_indexer.h"
#include "grouped_norm.h"
#include "headwise.h"
#include "indexer.h"
#include "latent.h"
#include "linear.h"
#include "lora.h"
#include "mamba.h"
#include "mamba2.h"
#include "multiply.h"
#include "ngrams.h"
#include "norm.h"
#include "streams.h"
#include "zero_experts.h"

#define QUOTE(name) #name
#define NAME(name) QUOTE(name)
#define KERNEL(name) operation<name>(#name)

namespace trireme {

constexpr Operation OPERATIONS[] = {
    KERNEL(AdaptedLinear),
    KERNEL(AllReduce),
    KERNEL(ByAdapter),
    KERNEL(CausalConv),
    KERNEL(ClampedProduct),
    KERNEL(Concatenate),
    KERNEL(DeltaRule),
    KERNEL(Embedding),
    KERNEL(Experts),
    KERNEL(GroupedNorm),
    KERNEL(GroupIndexer),
    KERNEL(GroupMeanSquares),
    KERNEL(HeadwiseLinear),
    KERNEL(Indexer),
    KERNEL(LatentAttention),
    KERNEL(Linear),
    KERNEL(LoraDelta),
    KERNEL(Mamba2Scan),
    KERNEL(Multiply),
    KERNEL(NGramEmbedding),
    KERNEL(Norm),
    KERNEL(PagedAttention),
    KERNEL(QKMeanSquares),
    KERNEL(Route),
    KERNEL(SelectiveScan),
    KERNEL(SpreadOverStreams),
    KERNEL(StreamGates),
    KERNEL(SumStreams),
    KERNEL(ZeroExperts),
};

const Variant VARIANT{NAME(VARIANT), LANES, OPERATIONS, sizeof OPERATIONS / sizeof(Operation)};

}  // namespace trireme
