// Finds each level's best (anchor, class) pairs above the score threshold, exactly.
//
//   clear_counters   zeroes the histograms and counters
//   count_scores     reads every score once, and builds a coarse histogram for each level
//   choose_bins      finds the lowest bin that holds one of the level's best
//   gather_scores    lists the pairs from that bin up, visiting only threads that saw any
//   select_best      cuts each list to the exact best, and joins the levels
//
// A pair is a 64-bit key: the score's bits, then the inverted index. Keys are unique, and a larger
// key is a better pair, so the order in which atomics land never shows in the result. 0 is no pair.

constexpr int SCAN_THREADS = 256;
constexpr int SCAN_VECTORS = 4;  // 16-byte loads for each thread: enough to keep memory busy.
constexpr int BLOCK = 1024;      // Threads in the kernels that give one block a whole list.
constexpr int BINS = 4096, BIN_SHIFT = 50;  // The key of a score of 1 is in bin 4064.

struct Level {
  unsigned first, size;  // Its pairs, as indices `anchor * classes + class` within an image.
  unsigned keep;         // nms_pre, or `size` if that is less.
  unsigned first_block;  // Of the two kernels that scan.
  unsigned list_offset, list_capacity;
  unsigned columns, stride_y, stride_x, first_base, bases;  // Its anchors.
};

struct LevelState {
  unsigned histogram[BINS];
  unsigned lowest_bin, listed;
};

enum Group { BY_CLASS, BY_LEVEL, ALL_TOGETHER };
enum Clip { BEFORE_NMS, AFTER_NMS, NEVER };

struct DecodeJob {
  Tensor scores, deltas, corners, centerness, rois;  // Null where the head has no such output.
  const float* geometry;                             // (B, geometry_columns)
  const Level* levels;
  const float4* base_anchors;
  // The workspace.
  LevelState* states;     // (B, levels)
  unsigned* totals;       // (B): how many candidates each image has.
  unsigned* hits;         // (B, scan blocks, warps): a bit for each thread that saw a candidate.
  u64* lists;             // (B, list_size)
  u64* candidates;        // (B, max_candidates)
  float4* kept_boxes;     // (B, max_boxes)
  int* kept_groups;       // (B, max_boxes)
  // The results. Proposals have no scores or labels.
  int* count;
  float4* boxes;
  float* out_scores;
  int* labels;
  unsigned num_levels, classes, anchors, list_size, max_candidates, max_boxes;
  unsigned geometry_columns;
  int logits, best_class_only, rest_column, class_deltas, rescale, clip, use_nms, group;
  float raw_floor;  // A raw value at or below this cannot pass `score_thr`.
  float score_thr, iou_thr, min_size, min_log_scale, max_log_scale, max_shift;
  float means[4], stds[4];
};

__device__ inline float sigmoid(float logit) { return 1.0f / (1.0f + expf(-logit)); }
__device__ inline u64 make_key(float score, unsigned pair) {
  return (u64)__float_as_uint(score) << 32 | ~pair;
}
__device__ inline float key_score(u64 key) { return __uint_as_float((unsigned)(key >> 32)); }
__device__ inline unsigned key_pair(u64 key) { return ~(unsigned)key; }

// Says whether no class of the pair's row has a higher value than `raw`, and no lower class the same.
__device__ inline bool is_best_class(const DecodeJob& job, u64 image_start, unsigned pair, float raw) {
  const unsigned label = pair % job.classes;
  for (unsigned other = 0; other < job.classes; ++other) {
    const float rival = job.scores[image_start + (pair - label) + other];
    if (rival > raw || (rival == raw && other < label)) return false;
  }
  return true;
}

// Returns the key of a pair, or 0 if it is no candidate. A score that is NaN is above no threshold.
__device__ inline u64 read_key(const DecodeJob& job, unsigned image, unsigned pair) {
  const u64 image_start = (u64)image * job.anchors * job.classes;
  const float raw = job.scores[image_start + pair];
  if (!(raw > job.raw_floor)) return 0;
  if (job.rest_column && pair % job.classes == job.classes - 1) return 0;
  if (job.best_class_only && !is_best_class(job, image_start, pair, raw)) return 0;
  const float score = job.logits ? sigmoid(raw) : fminf(raw, 1.0f);
  return score > job.score_thr ? make_key(score, pair) : 0;
}

// Returns the sum of `value` over the lower threads of the block. All BLOCK threads must call it.
__device__ inline unsigned sum_before(unsigned value) {
  __shared__ unsigned warp_sums[BLOCK / 32];
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  unsigned sum = value;
  for (unsigned step = 1; step < 32; step *= 2) {
    const unsigned lower = __shfl_up_sync(ALL_LANES, sum, step);
    if (lane >= step) sum += lower;
  }
  if (lane == 31) warp_sums[warp] = sum;
  __syncthreads();
  for (unsigned other = 0; other < warp; ++other) sum += warp_sums[other];
  __syncthreads();
  return sum - value;
}

// Radix selection. Of the keys `key_at(0 .. size)` that are below `limit`, exactly the best
// `wanted` (or all, if there are fewer) are at or above the result. All BLOCK threads must call it.
template <typename KeyAt>
__device__ inline u64 lowest_key(KeyAt key_at, unsigned size, u64 limit, unsigned wanted) {
  __shared__ unsigned histogram[BLOCK];
  __shared__ unsigned found_digit, found_before, found_count;
  if (size <= wanted) return 1;
  u64 low = 0;
  for (int shift = 52;; shift = max(shift - 10, 0)) {  // Scores are at most 1, so keys have 62 bits.
    histogram[threadIdx.x] = 0;
    __syncthreads();
    if (threadIdx.x == 0) found_count = 0;
    for (unsigned i = threadIdx.x; i < size; i += BLOCK) {
      const u64 key = key_at(i);
      if (key && key >= low && key < limit) atomicAdd(&histogram[(key - low) >> shift], 1u);
    }
    __syncthreads();
    const unsigned digit = BLOCK - 1 - threadIdx.x, count = histogram[digit];
    const unsigned before = sum_before(count);
    if (before < wanted && wanted <= before + count)
      found_digit = digit, found_before = before, found_count = count;
    __syncthreads();
    if (found_count == 0) return 1;
    low += (u64)found_digit << shift;
    wanted -= found_before;
    if (wanted == found_count) return low ? low : 1;  // Certain at shift 0, as keys are unique.
    limit = min(limit, low + (1ull << shift));
  }
}

// The scores that one thread of a scanning kernel covers. The grid is (scan blocks, images).
struct Slice {
  unsigned level, first, size;
  int width;            // Scores in 16 bytes.
  const char* scores;   // The level's first.
  long long start;      // Of the thread's first vector, within the level. It may be below 0.

  __device__ Slice(const DecodeJob& job) {
    level = 0;
    while (level + 1 < job.num_levels && blockIdx.x >= job.levels[level + 1].first_block) ++level;
    first = job.levels[level].first, size = job.levels[level].size;
    const int bytes = job.scores.half ? 2 : 4;
    width = job.scores.half ? 8 : 4;
    scores = (const char*)job.scores.data + ((u64)blockIdx.y * job.anchors * job.classes + first) * bytes;
    // A level starts anywhere, and vectors start at multiples of 16 bytes.
    const int skipped = (int)((u64)scores % 16) >> (job.scores.half ? 1 : 2);
    const long long block = blockIdx.x - job.levels[level].first_block;
    start = (block * SCAN_VECTORS * SCAN_THREADS + threadIdx.x) * width - skipped;
  }

  __device__ long long vector_start(int vector) const { return start + vector * SCAN_THREADS * width; }

  // The quick test that nearly every score fails. A vector across the level's edge always passes.
  __device__ bool may_hold_candidate(const DecodeJob& job) const {
    uint4 loaded[SCAN_VECTORS];
    bool hit = false;
#pragma unroll
    for (int vector = 0; vector < SCAN_VECTORS; ++vector) {
      const long long at = vector_start(vector);
      const bool inside = at >= 0 && at + width <= size;
      loaded[vector] = uint4{~0u, ~0u, ~0u, ~0u};  // NaN in both types.
      if (inside) loaded[vector] = *(const uint4*)(scores + at * (job.scores.half ? 2 : 4));
      else hit |= at < size;
    }
#pragma unroll
    for (int vector = 0; vector < SCAN_VECTORS; ++vector) {
      const unsigned words[4] = {loaded[vector].x, loaded[vector].y, loaded[vector].z, loaded[vector].w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float raw = job.scores.half
                              ? fmaxf(half_to_float(words[i] & 0xffff), half_to_float(words[i] >> 16))
                              : __uint_as_float(words[i]);
        hit |= raw > job.raw_floor;
      }
    }
    return hit;
  }

  template <typename Visit>
  __device__ void for_each_candidate(const DecodeJob& job, Visit visit) const {
    for (int vector = 0; vector < SCAN_VECTORS; ++vector)
      for (long long at = vector_start(vector), end = at + width; at < end; ++at)
        if (at >= 0 && at < size)
          if (const u64 key = read_key(job, blockIdx.y, first + (unsigned)at)) visit(key);
  }
};

__device__ inline unsigned& warp_hits(const DecodeJob& job) {
  return job.hits[((u64)blockIdx.y * gridDim.x + blockIdx.x) * (SCAN_THREADS / 32) + threadIdx.x / 32];
}

// This kernel, choose_bins and select_best have a grid of (levels, images).
extern "C" __global__ void __launch_bounds__(BLOCK) clear_counters(const DecodeJob job) {
  LevelState& state = job.states[blockIdx.y * job.num_levels + blockIdx.x];
  for (int bin = threadIdx.x; bin < BINS; bin += BLOCK) state.histogram[bin] = 0;
  if (threadIdx.x == 0) state.lowest_bin = state.listed = 0;
  if (threadIdx.x == 0 && blockIdx.x == 0) job.totals[blockIdx.y] = 0;
}

extern "C" __global__ void __launch_bounds__(SCAN_THREADS) count_scores(const DecodeJob job) {
  __shared__ unsigned histogram[BINS];
  const Slice slice(job);
  const bool hit = slice.may_hold_candidate(job);
  const unsigned hits = __ballot_sync(ALL_LANES, hit);
  if (threadIdx.x % 32 == 0) warp_hits(job) = hits;
  if (!__syncthreads_or(hit)) return;
  for (int bin = threadIdx.x; bin < BINS; bin += SCAN_THREADS) histogram[bin] = 0;
  __syncthreads();
  if (hit) slice.for_each_candidate(job, [&](u64 key) { atomicAdd(&histogram[key >> BIN_SHIFT], 1u); });
  __syncthreads();
  LevelState& state = job.states[blockIdx.y * job.num_levels + slice.level];
  for (int bin = threadIdx.x; bin < BINS; bin += SCAN_THREADS)
    if (histogram[bin]) atomicAdd(&state.histogram[bin], histogram[bin]);
}

extern "C" __global__ void __launch_bounds__(BLOCK) choose_bins(const DecodeJob job) {
  constexpr int EACH = BINS / BLOCK;
  LevelState& state = job.states[blockIdx.y * job.num_levels + blockIdx.x];
  const unsigned keep = job.levels[blockIdx.x].keep, top = BINS - 1 - threadIdx.x * EACH;
  unsigned counts[EACH], sum = 0;
  for (int i = 0; i < EACH; ++i) sum += counts[i] = state.histogram[top - i];
  unsigned before = sum_before(sum);
  for (int i = 0; i < EACH; before += counts[i++])
    if (before < keep && keep <= before + counts[i]) state.lowest_bin = top - i;
}

extern "C" __global__ void __launch_bounds__(SCAN_THREADS) gather_scores(const DecodeJob job) {
  if (!(warp_hits(job) >> threadIdx.x % 32 & 1)) return;
  const Slice slice(job);
  LevelState& state = job.states[blockIdx.y * job.num_levels + slice.level];
  const unsigned lowest_bin = state.lowest_bin, capacity = job.levels[slice.level].list_capacity;
  u64* list = job.lists + (u64)blockIdx.y * job.list_size + job.levels[slice.level].list_offset;
  slice.for_each_candidate(job, [&](u64 key) {
    if (key >> BIN_SHIFT < lowest_bin) return;
    const unsigned slot = atomicAdd(&state.listed, 1u);
    if (slot < capacity) list[slot] = key;
  });
}

extern "C" __global__ void __launch_bounds__(BLOCK) select_best(const DecodeJob job) {
  __shared__ unsigned next_slot;
  const unsigned image = blockIdx.y;
  const Level level = job.levels[blockIdx.x];
  const unsigned listed = job.states[image * job.num_levels + blockIdx.x].listed;
  const u64* list = job.lists + (u64)image * job.list_size + level.list_offset;
  // Only a mass of near-equal scores overflows the list. Then the scores themselves are searched,
  // which is slow and loses nothing.
  const bool overflowed = listed > level.list_capacity;
  const unsigned size = overflowed ? level.size : listed;
  const auto key_at = [&](unsigned i) { return overflowed ? read_key(job, image, level.first + i) : list[i]; };
  const u64 lowest = lowest_key(key_at, size, ~0ull, level.keep);
  if (threadIdx.x == 0) next_slot = atomicAdd(&job.totals[image], min(listed, level.keep));
  __syncthreads();
  for (unsigned i = threadIdx.x; i < size; i += BLOCK) {
    u64 key = key_at(i);
    if (key < lowest) continue;
    if (job.centerness.data) {
      const unsigned pair = key_pair(key);
      const float factor = sigmoid(job.centerness[(u64)image * job.anchors + pair / job.classes]);
      key = is_finite(factor) ? make_key(key_score(key) * factor, pair) : 0;
    }
    job.candidates[(u64)image * job.max_candidates + atomicAdd(&next_slot, 1u)] = key;
  }
}
