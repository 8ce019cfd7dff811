// Aligned, averaging RoIAlign, in which each box reads the feature map that suits its size.

constexpr int MAX_MAPS = 8, POOL_THREADS = 256;
constexpr int POOL_CHANNELS = 8;  // For each thread. They share the arithmetic of a sample.

struct FeatureMap {
  void* data;  // (B, channels, height, width) or with the channels last, of the output's type.
  int height, width, channels_last;
  float scale;  // 1 / stride
};

struct RoiAlignJob {
  FeatureMap maps[MAX_MAPS];
  const float4* rois;  // (B, rois_per_image)
  Tensor pooled;       // (B * rois_per_image, channels, size, size)
  int num_maps, rois_per_image, channels, size, sampling_ratio;
  float finest_scale;
};

// The samples of one bin along one axis.
struct Samples {
  float start, bin, count;
  int first, last, extent;

  __device__ Samples(float low, float high, float scale, int index, int map_extent, const RoiAlignJob& job) {
    low = low * scale - 0.5f, high = high * scale - 0.5f;
    bin = (high - low) / job.size;
    start = low + index * bin;
    extent = map_extent;
    count = job.sampling_ratio ? job.sampling_ratio : clamp(ceilf(bin), 0.0f, 1e9f);
    first = 0, last = (int)count;
    // Samples off the map add nothing. Skipping them bounds the time that a huge box takes.
    if (!job.sampling_ratio && count > extent) {
      first = (int)clamp((-2.0f - start) * count / bin - 1.0f, 0.0f, count);
      last = min(last, first + 2 * extent + 16);
    }
  }

  // Gives sample `i` as two cells and the weight of the second. Returns false if it is off the map.
  __device__ bool locate(int i, int& low, int& high, float& weight) const {
    float at = start + (i + 0.5f) * bin / count;
    if (!(at >= -1.0f && at <= extent)) return false;
    at = clamp(at, 0.0f, extent - 1);
    low = (int)at, high = min(low + 1, extent - 1), weight = at - low;
    return true;
  }
};

// One thread fills one bin of POOL_CHANNELS channels. The grid is (RoIs, parts of an RoI).
extern "C" __global__ void __launch_bounds__(POOL_THREADS, 3) roi_align(const RoiAlignJob job) {
  const int bins = job.size * job.size, task = blockIdx.y * blockDim.x + threadIdx.x;
  const int groups = (job.channels + POOL_CHANNELS - 1) / POOL_CHANNELS;
  if (task >= bins * groups) return;

  const float4 roi = job.rois[blockIdx.x];
  const float side = sqrtf((roi.z - roi.x) * (roi.w - roi.y));
  const int level = (int)clamp(floorf(log2f(side / job.finest_scale + 1e-6f)), 0.0f, job.num_maps - 1);
  FeatureMap map = job.maps[0];
#pragma unroll
  for (int i = 1; i < MAX_MAPS; ++i)  // A variable index would copy the job to local memory.
    if (i == level) map = job.maps[i];

  // A thread takes every `groups`th channel. Its neighbours take what lies next to that in memory,
  // so that a warp's load touches few cache lines.
  const int bin = map.channels_last ? task / groups : task % bins;
  const int first_channel = map.channels_last ? task % groups : task / bins;
  const int channels = (job.channels - first_channel + groups - 1) / groups;

  // Offsets within one image's map take 32 bits, which halves the registers that they need.
  const unsigned plane = map.height * map.width;
  const unsigned channel_step = map.channels_last ? 1 : plane, cell_step = map.channels_last ? job.channels : 1;
  const u64 first = (u64)(blockIdx.x / job.rois_per_image) * plane * job.channels + first_channel * channel_step;
  const Tensor features{(char*)map.data + first * (job.pooled.half ? 2 : 4), job.pooled.half};
  const Samples rows(roi.y, roi.w, map.scale, bin / job.size, map.height, job);
  const Samples columns(roi.x, roi.z, map.scale, bin % job.size, map.width, job);
  float sums[POOL_CHANNELS] = {};
  for (int i = rows.first; i < rows.last; ++i) {
    int top, bottom, left, right;
    float down, across;
    if (!rows.locate(i, top, bottom, down)) continue;
    for (int j = columns.first; j < columns.last; ++j) {
      if (!columns.locate(j, left, right, across)) continue;
      const float a = (1 - down) * (1 - across), b = (1 - down) * across;
      const float c = down * (1 - across), d = down * across;
      const unsigned upper = top * map.width * cell_step, lower = bottom * map.width * cell_step;
      const unsigned near = left * cell_step, far = right * cell_step;
#pragma unroll
      for (int channel = 0; channel < POOL_CHANNELS; ++channel) {
        // Reading the last channel again, in place of a branch, lets all loads start together.
        const unsigned origin = min(channel, channels - 1) * groups * channel_step;
        sums[channel] += a * features[origin + upper + near] + b * features[origin + upper + far] +
                         c * features[origin + lower + near] + d * features[origin + lower + far];
      }
    }
  }
  const float count = fmaxf(rows.count * columns.count, 1.0f);
#pragma unroll
  for (int channel = 0; channel < POOL_CHANNELS; ++channel)
    if (channel < channels)
      job.pooled.store(((u64)blockIdx.x * job.channels + first_channel + channel * groups) * bins + bin,
                       sums[channel] / count);
}
