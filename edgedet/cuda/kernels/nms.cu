// Greedy NMS with one block for each image. It takes the best BLOCK candidates that are left,
// sorts and decodes them, and stops once `max_boxes` are kept. So the work follows the number of
// boxes kept, and no matrix of overlaps is needed. Without `use_nms`, no box loses to another.

__device__ inline float4 read_box(const Tensor& boxes, u64 row) {
  return float4{boxes[row * 4], boxes[row * 4 + 1], boxes[row * 4 + 2], boxes[row * 4 + 3]};
}

// Tested before each clamp, because fminf and fmaxf hide a NaN.
__device__ inline bool has_nan(float4 box) {
  return box.x != box.x || box.y != box.y || box.z != box.z || box.w != box.w;
}

__device__ inline float4 grid_anchor(const DecodeJob& job, const Level& level, unsigned pair) {
  const unsigned index = (pair - level.first) / job.classes, cell = index / level.bases;
  const float4 base = job.base_anchors[level.first_base + index % level.bases];
  const float x = cell % level.columns * level.stride_x, y = cell / level.columns * level.stride_y;
  return float4{base.x + x, base.y + y, base.z + x, base.w + y};
}

// `box` comes in as the anchor, and goes out moved by `raw`: dx, dy, dw, dh. Returns false for NaN.
__device__ inline bool apply_deltas(const DecodeJob& job, float4 raw, float4& box) {
  const float4 delta{raw.x * job.stds[0] + job.means[0], raw.y * job.stds[1] + job.means[1],
                     raw.z * job.stds[2] + job.means[2], raw.w * job.stds[3] + job.means[3]};
  const auto move_axis = [&](float& low, float& high, float shift, float log_scale) {
    const float size = high - low;
    const float centre = (low + high) * 0.5f + clamp(size * shift, -job.max_shift, job.max_shift);
    const float half = size * expf(clamp(log_scale, job.min_log_scale, job.max_log_scale)) * 0.5f;
    low = centre - half, high = centre + half;
  };
  move_axis(box.x, box.z, delta.x, delta.z);
  move_axis(box.y, box.w, delta.y, delta.w);
  return !has_nan(delta);
}

// Takes a box from canvas pixels to source pixels. An image's geometry is its height and width on
// the canvas, the y and x scales, and, if it has six columns, the padding above and left.
__device__ inline float4 to_source(const DecodeJob& job, unsigned image, float4 box, bool clip) {
  const float* geometry = job.geometry + image * job.geometry_columns;
  const auto map = [&](float value, int axis) {
    if (job.geometry_columns > 4) value -= geometry[4 + axis];
    if (clip) value = clamp(value, 0.0f, geometry[axis]);
    return job.rescale ? value / geometry[2 + axis] : value;
  };
  return float4{map(box.x, 1), map(box.y, 0), map(box.z, 1), map(box.w, 0)};
}

// Decodes a pair into source pixels: `box` as NMS sees it, and `reported` as the result gives it.
// Returns false for a box that is too small or not finite.
__device__ inline bool decode_box(const DecodeJob& job, unsigned image, unsigned pair, float4& box,
                                  float4& reported, int& group) {
  const unsigned label = pair % job.classes;
  const u64 row = (u64)image * job.anchors + pair / job.classes;
  unsigned level = 0;
  while (level + 1 < job.num_levels && pair >= job.levels[level + 1].first) ++level;
  group = job.group == BY_CLASS ? label : job.group == BY_LEVEL ? level : 0;

  if (job.corners.data) {
    box = read_box(job.corners, row);
  } else {
    box = job.rois.data ? read_box(job.rois, row) : grid_anchor(job, job.levels[level], pair);
    const float4 deltas = read_box(job.deltas, job.class_deltas ? row * job.classes + label : row);
    if (!apply_deltas(job, deltas, box)) return false;
  }
  if (has_nan(box)) return false;
  reported = to_source(job, image, box, job.clip != NEVER);
  box = job.clip == AFTER_NMS ? to_source(job, image, box, false) : reported;
  const bool finite = is_finite(box.x) && is_finite(box.y) && is_finite(box.z) && is_finite(box.w);
  return finite && box.z - box.x > job.min_size && box.w - box.y > job.min_size;
}

__device__ inline bool overlaps(float4 a, float4 b, float iou_thr) {
  const float width = fminf(a.z, b.z) - fmaxf(a.x, b.x), height = fminf(a.w, b.w) - fmaxf(a.y, b.y);
  if (width <= 0.0f || height <= 0.0f) return false;
  const float common = width * height;
  return common / ((a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - common) > iou_thr;
}

// A bitonic sort, best first. `keys` holds 0 from `size` to BLOCK.
__device__ inline void sort_keys(u64* keys, unsigned size) {
  for (unsigned run = 2; run / 2 < size; run *= 2)
    for (unsigned gap = run / 2; gap; gap /= 2) {
      if (threadIdx.x < BLOCK / 2) {
        const unsigned low = 2 * threadIdx.x - (threadIdx.x & (gap - 1)), high = low + gap;
        const u64 a = keys[low], b = keys[high];
        if ((a < b) == ((low & run) == 0)) keys[low] = b, keys[high] = a;
      }
      __syncthreads();
    }
}

__device__ inline void write_row(const DecodeJob& job, u64 row, float4 box, float score, int label) {
  job.boxes[row] = box;
  if (job.out_scores) job.out_scores[row] = score, job.labels[row] = label;
}

extern "C" __global__ void __launch_bounds__(BLOCK) suppress(const DecodeJob job) {
  __shared__ u64 keys[BLOCK];
  __shared__ float4 boxes[BLOCK];
  __shared__ int groups[BLOCK];
  __shared__ unsigned survivors[BLOCK / 32], taken;
  const unsigned image = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u64 first_row = (u64)image * job.max_boxes;
  const u64* candidates = job.candidates + (u64)image * job.max_candidates;
  const unsigned total = job.totals[image];
  unsigned kept = 0;

  for (u64 limit = ~0ull; limit > 1 && kept < job.max_boxes;) {
    const u64 lowest = lowest_key([&](unsigned i) { return candidates[i]; }, total, limit, BLOCK);
    keys[threadIdx.x] = 0;
    if (threadIdx.x == 0) taken = 0;
    __syncthreads();
    for (unsigned i = threadIdx.x; i < total; i += BLOCK)
      if (const u64 key = candidates[i]; key >= lowest && key < limit) keys[atomicAdd(&taken, 1u)] = key;
    __syncthreads();
    const unsigned size = taken;
    limit = lowest;
    sort_keys(keys, size);

    // From here, each thread holds the candidate of its rank.
    const u64 key = keys[threadIdx.x];
    float4 box{}, reported{};
    int group = 0;
    bool alive = key && decode_box(job, image, key_pair(key), box, reported, group);
    boxes[threadIdx.x] = box, groups[threadIdx.x] = group;
    const auto loses_to = [&](int other_group, const float4& other) {
      return job.use_nms && other_group == group && overlaps(other, box, job.iou_thr);
    };
    for (unsigned i = 0; job.use_nms && alive && i < kept; ++i)
      alive = !loses_to(job.kept_groups[first_row + i], job.kept_boxes[first_row + i]);
    __syncthreads();

    // Each warp in turn settles its 32 candidates. The later warps then test against those left.
    for (unsigned turn = 0; turn * 32 < size && kept < job.max_boxes; ++turn) {
      if (warp == turn) {
        unsigned mask = __ballot_sync(ALL_LANES, alive);
        for (unsigned waiting = mask; waiting; waiting &= (waiting - 1) & mask) {
          const unsigned best = __ffs(waiting) - 1, other = turn * 32 + best;
          if (alive && lane > best) alive = !loses_to(groups[other], boxes[other]);
          mask = __ballot_sync(ALL_LANES, alive);
        }
        if (lane == 0) survivors[turn] = mask;
      }
      __syncthreads();
      const unsigned mask = survivors[turn];
      if (warp > turn)
        for (unsigned waiting = mask; alive && waiting; waiting &= waiting - 1) {
          const unsigned other = turn * 32 + __ffs(waiting) - 1;
          alive = !loses_to(groups[other], boxes[other]);
        }
      const unsigned rank = kept + __popc(mask & ((1u << lane) - 1));
      if (warp == turn && alive && rank < job.max_boxes) {
        job.kept_boxes[first_row + rank] = box, job.kept_groups[first_row + rank] = group;
        write_row(job, first_row + rank, reported, key_score(key), key_pair(key) % job.classes);
      }
      kept = min(kept + __popc(mask), job.max_boxes);
    }
    __syncthreads();
  }

  for (unsigned row = kept + threadIdx.x; row < job.max_boxes; row += BLOCK)
    write_row(job, first_row + row, float4{}, 0.0f, 0);
  if (threadIdx.x == 0) job.count[image] = kept;
}
