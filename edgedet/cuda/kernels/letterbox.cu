// Resizes, normalises and pads BGR, NV12 and I420 frames into the network's float32 (B, 3, H, W)
// input. All that depends on a frame is read from memory, so one CUDA graph serves every frame.

// The two source rows, or columns, that one output row or column blends. With PILLOW it
// blends all from `first` to `second`, and the two floats are the filter's centre and radius.
struct alignas(16) Tap {
  int first, second;
  float first_weight, second_weight;
};

// The colour planes of a YUV frame, with one sample for two columns.
struct Chroma {
  const unsigned char *u, *v;
  int row_stride, column_stride;  // In bytes. In NV12, v is u + 1 and the columns are 2 apart.
  int row_shift;                  // 1 if two rows share their colour, or 0 if each has its own.
  int black;                      // Its luma.
  int luma_gain, blue_u, green_u, green_v, red_v;  // With 13 fractional bits.
  int is_yuv;                                      // If not, the rest is unused.
};

enum Resampling { TORCH, OPENCV, PILLOW };

struct Frame {
  const unsigned char* pixels;                          // BGR, or the luma plane.
  long long row_stride, column_stride, channel_stride;  // In bytes, of either sign.
  int height, width;                                    // After resizing.
  int top, left;                                        // The padding above and left.
  Chroma chroma;
};

struct LetterboxJob {
  const Frame* frames;  // (B)
  const Tap* taps;      // (B, height + width): the rows, then the columns.
  float* images;
  int height, width;
  int resampling, rgb;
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

__device__ inline unsigned to_byte(int value) { return value < 0 ? 0 : value > 255 ? 255 : value; }

// Each product is rounded down, as FFmpeg does on x86, so a frame gives the same bytes as there.
__device__ inline unsigned load_yuv(const Frame& frame, int row, int column) {
  const Chroma& chroma = frame.chroma;
  const long long at =
      (long long)(row >> chroma.row_shift) * chroma.row_stride + (column >> 1) * chroma.column_stride;
  const int u = chroma.u[at] - 128, v = chroma.v[at] - 128;
  const int y = (frame.pixels[row * frame.row_stride + column] - chroma.black) * chroma.luma_gain >> 13;
  return to_byte(y + (u * chroma.blue_u >> 13)) |
         to_byte(y + (u * chroma.green_u >> 13) + (v * chroma.green_v >> 13)) << 8 |
         to_byte(y + (v * chroma.red_v >> 13)) << 16;
}

// A Jetson's GPU does not cache pinned memory, so there every load goes to DRAM. Neighbouring
// pixels of a BGR, BGRx or reversed RGB frame take one or two loads in place of six.
__device__ inline PixelPair load_pair(const Frame& frame, int row, Tap column) {
  if (frame.chroma.is_yuv) {
    const unsigned pixel = load_yuv(frame, row, column.first);
    return {pixel, column.second == column.first ? pixel : load_yuv(frame, row, column.second)};
  }
  const unsigned char* first = frame.pixels + row * frame.row_stride + column.first * frame.column_stride;
  const long long gap = (column.second - column.first) * frame.column_stride;
  const bool reversed = frame.channel_stride == -1;
  if (gap < 0 || gap > 5 || !(reversed || frame.channel_stride == 1))
    return {load_pixel(first, frame.channel_stride), load_pixel(first + gap, frame.channel_stride)};
  const u64 bytes = load_bytes(reversed ? first - 2 : first, (int)gap + 3);
  const PixelPair pair = {(unsigned)bytes, (unsigned)(bytes >> (8 * gap))};
  return reversed ? PixelPair{swap_ends(pair.first), swap_ends(pair.second)} : pair;
}

__device__ inline float triangle(Tap tap, int cell) {
  const float distance = (cell + 0.5f - tap.first_weight) / tap.second_weight;
  return fmaxf(1.0f - fmaxf(distance, -distance), 0.0f);
}

// Pillow's BILINEAR on uint8, as B, G and R: along each row, rounded, and then between the rows.
__device__ inline void blend_pillow(const Frame& frame, Tap rows, Tap columns, float* bgr) {
  float sums[3] = {0, 0, 0}, total = 0;
  for (int row = rows.first; row <= rows.second; ++row) {
    float along[3] = {0, 0, 0}, along_total = 0;
    for (int column = columns.first; column <= columns.second; ++column) {
      const unsigned pixel = load_pair(frame, row, Tap{column, column, 1, 0}).first;
      const float weight = triangle(columns, column);
      along_total += weight;
      for (int i = 0; i < 3; ++i) along[i] += weight * (pixel >> 8 * i & 0xff);
    }
    const float weight = triangle(rows, row);
    total += weight;
    for (int i = 0; i < 3; ++i) sums[i] += weight * (int)(along[i] / along_total + 0.5f);
  }
  for (int i = 0; i < 3; ++i) bgr[i] = (int)(sums[i] / total + 0.5f);
}

__device__ inline void blend_four(const Frame& frame, Tap row, Tap column, bool fixed_point, float* bgr) {
  const PixelPair top = load_pair(frame, row.first, column);
  const PixelPair bottom = row.second == row.first ? top : load_pair(frame, row.second, column);
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const int a = top.first >> 8 * i & 0xff, b = top.second >> 8 * i & 0xff;
    const int c = bottom.first >> 8 * i & 0xff, d = bottom.second >> 8 * i & 0xff;
    bgr[i] = fixed_point ? blend_fixed(a, b, c, d, row, column) : blend_float(a, b, c, d, row, column);
  }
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
    float bgr[3];
    if (job.resampling == PILLOW)
      blend_pillow(frame, row, column, bgr);
    else
      blend_four(frame, row, column, job.resampling == OPENCV, bgr);
#pragma unroll
    for (int channel = 0; channel < 3; ++channel) {
      const float value = job.rgb ? bgr[2 - channel] : bgr[channel];
      values[channel] = (value - job.mean[channel]) / job.deviation[channel];
    }
  }
#pragma unroll
  for (int channel = 0; channel < 3; ++channel)
    job.images[((u64)(image * 3 + channel) * job.height + y) * job.width + x] = values[channel];
}
