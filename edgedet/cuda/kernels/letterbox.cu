// Resizes, normalises and pads uint8 BGR frames into the network's float32 (B, 3, H, W) input.
// All that depends on a frame is read from memory, so one CUDA graph serves every frame size.

// The two source rows, or columns, that one output row or column blends.
struct alignas(16) Tap {
  int first, second;
  float first_weight, second_weight;
};

struct Frame {
  const unsigned char* pixels;
  long long row_stride, column_stride, channel_stride;  // In bytes, of either sign.
  int height, width;                                    // After resizing.
  int top, left;                                        // The padding above and left.
};

struct LetterboxJob {
  const Frame* frames;  // (B)
  const Tap* taps;      // (B, height + width): the rows, then the columns.
  float* images;
  int height, width;
  int fixed_point, rgb;
  float mean[3], deviation[3], pad[3];
};

// OpenCV's INTER_LINEAR on uint8. Weights have 11 fractional bits, and each shift truncates.
__device__ inline float blend_fixed(int a, int b, int c, int d, Tap row, Tap column) {
  const int left = (int)column.first_weight, right = (int)column.second_weight;
  const int top = (int)row.first_weight * ((a * left + b * right) >> 4);
  const int bottom = (int)row.second_weight * ((c * left + d * right) >> 4);
  return ((top >> 16) + (bottom >> 16) + 2) >> 2;
}

__device__ inline float blend_float(float a, float b, float c, float d, Tap row, Tap column) {
  return row.first_weight * (a * column.first_weight + b * column.second_weight) +
         row.second_weight * (c * column.first_weight + d * column.second_weight);
}

// The two pixels that an output pixel takes from one source row, each as B, G, R from bit 0 up.
struct PixelPair {
  unsigned first, second;
};

// Returns `count` bytes, at most 8, from the one or two aligned words that hold them. A word that
// holds a byte of the frame lies in the same page, so reading all of it is safe.
__device__ inline u64 load_bytes(const unsigned char* start, int count) {
  const int skipped = (u64)start % 8;
  const u64* words = (const u64*)(start - skipped);
  u64 bytes = words[0] >> (8 * skipped);
  if (skipped + count > 8) bytes |= words[1] << (64 - 8 * skipped);
  return bytes;
}

__device__ inline unsigned load_pixel(const unsigned char* pixel, long long channel_stride) {
  return pixel[0] | pixel[channel_stride] << 8 | pixel[2 * channel_stride] << 16;
}

__device__ inline unsigned swap_ends(unsigned pixel) {
  return (pixel & 0xff) << 16 | (pixel & 0xff00) | (pixel >> 16 & 0xff);
}

// A Jetson's GPU does not cache pinned memory, so there every load goes to DRAM. Neighbouring
// pixels of a BGR, BGRx or reversed RGB frame take one or two loads in place of six.
__device__ inline PixelPair load_pair(const Frame& frame, int row, Tap column) {
  const unsigned char* first = frame.pixels + row * frame.row_stride + column.first * frame.column_stride;
  const long long gap = (column.second - column.first) * frame.column_stride;
  const bool reversed = frame.channel_stride == -1;
  if (gap < 0 || gap > 5 || !(reversed || frame.channel_stride == 1))
    return {load_pixel(first, frame.channel_stride), load_pixel(first + gap, frame.channel_stride)};
  const u64 bytes = load_bytes(reversed ? first - 2 : first, (int)gap + 3);
  const PixelPair pair = {(unsigned)bytes, (unsigned)(bytes >> (8 * gap))};
  return reversed ? PixelPair{swap_ends(pair.first), swap_ends(pair.second)} : pair;
}

// One thread writes the three channels of one pixel. The grid is (columns, rows, images).
extern "C" __global__ void letterbox(const LetterboxJob job) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y, image = blockIdx.z;
  if (x >= job.width) return;
  const Frame frame = job.frames[image];
  float values[3] = {job.pad[0], job.pad[1], job.pad[2]};
  const int image_y = y - frame.top, image_x = x - frame.left;
  if (image_y >= 0 && image_y < frame.height && image_x >= 0 && image_x < frame.width) {
    const Tap* taps = job.taps + image * (job.height + job.width);
    const Tap row = taps[image_y], column = taps[job.height + image_x];
    const PixelPair top = load_pair(frame, row.first, column), bottom = load_pair(frame, row.second, column);
#pragma unroll
    for (int channel = 0; channel < 3; ++channel) {
      const int shift = 8 * (job.rgb ? 2 - channel : channel);
      const int a = top.first >> shift & 0xff, b = top.second >> shift & 0xff;
      const int c = bottom.first >> shift & 0xff, d = bottom.second >> shift & 0xff;
      const float value = job.fixed_point ? blend_fixed(a, b, c, d, row, column)
                                          : blend_float(a, b, c, d, row, column);
      values[channel] = (value - job.mean[channel]) / job.deviation[channel];
    }
  }
#pragma unroll
  for (int channel = 0; channel < 3; ++channel)
    job.images[((u64)(image * 3 + channel) * job.height + y) * job.width + x] = values[channel];
}
