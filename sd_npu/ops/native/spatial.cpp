// The kernels of VAEs and UNets, for x86 CPUs with AVX2 or AVX-512. Images are channels-last: [row][column][channel].
#include <vector>

#include "fp32.h"

namespace {

// Winograd's F(4x4, 3x3): 36 products for each 4x4 tile of the output, in place of 144.
// With these interpolation points it rounds several times less than with the usual 1 and 2.
constexpr float A = 0.625f, B = 1.5f, A2 = A * A, B2 = B * B;
constexpr i64 POINTS = 36, DEPTH = 128, OUTPUTS = 128;
// Up to FEW_TILES, transformed weights are used too seldom to be worth storing: they are made SLICE channels at a time.
constexpr i64 FEW_TILES = 128, SLICE = 64, SLICE_STRIDE = SLICE * COLS + 16;

inline void spread_input(const Vector* d, i64 stride, Vector* v) {
  const Vector d0 = d[0], d1 = d[stride], d2 = d[2 * stride], d3 = d[3 * stride], d4 = d[4 * stride], d5 = d[5 * stride];
  const Vector even_a = d4 - B2 * d2, odd_a = d3 - B2 * d1, even_b = d4 - A2 * d2, odd_b = d3 - A2 * d1;
  v[0] = even_a - A2 * (d2 - B2 * d0);
  v[1] = even_a + A * odd_a, v[2] = even_a - A * odd_a;
  v[3] = even_b + B * odd_b, v[4] = even_b - B * odd_b;
  v[5] = d5 - B2 * d3 - A2 * odd_a;
}

inline void spread_weight(const Vector* g, i64 stride, Vector* u) {
  constexpr float at_a = 1 / (2 * A2 * (A2 - B2)), at_b = 1 / (2 * B2 * (B2 - A2));
  const Vector g0 = g[0], g1 = g[stride], g2 = g[2 * stride], even_a = g0 + A2 * g2, even_b = g0 + B2 * g2;
  u[0] = g0 * (1 / (A2 * B2));
  u[1] = (even_a + A * g1) * at_a, u[2] = (even_a - A * g1) * at_a;
  u[3] = (even_b + B * g1) * at_b, u[4] = (even_b - B * g1) * at_b;
  u[5] = g2;
}

inline void gather_output(const Vector* m, i64 stride, Vector* y) {
  const Vector sum_a = m[stride] + m[2 * stride], gap_a = m[stride] - m[2 * stride];
  const Vector sum_b = m[3 * stride] + m[4 * stride], gap_b = m[3 * stride] - m[4 * stride];
  y[0] = m[0] + sum_a + sum_b;
  y[1] = A * gap_a + B * gap_b;
  y[2] = A2 * sum_a + B2 * sum_b;
  y[3] = A * A2 * gap_a + B * B2 * gap_b + m[5 * stride];
}

// A one-dimensional transform along both axes of an IN x IN square. Each pass transposes, so two restore the order.
template <int IN, int OUT, void (*transform)(const Vector*, i64, Vector*)>
inline void both_axes(const Vector* in, Vector* out) {
  Vector half[IN * OUT];
  for (int column = 0; column < IN; column++) transform(in + column, IN, half + column * OUT);
  for (int row = 0; row < OUT; row++) transform(half + row, OUT, out + row * OUT);
}

// The products run over (frame tap, channel) in chunks of at most DEPTH channels.
struct Plan {
  i64 height, width, taps, inputs, outputs, zoom, across, in_image, total, chunks, tiles;
  Plan(i64 images, i64 height, i64 width, i64 taps, i64 inputs, i64 outputs, i64 zoom)
      : height(height), width(width), taps(taps), inputs(inputs), outputs(outputs), zoom(zoom), across(ceil_div(width, 4)),
        in_image(across * ceil_div(height, 4)), total(images * in_image), chunks(taps * ceil_div(inputs, DEPTH)),
        tiles(has_few() ? ceil_div(total, ROWS) * ROWS : chunks > 4 || (LANES == 16 && chunks <= 2) ? 48 : 96) {}
  bool has_few() const { return total <= FEW_TILES; }
  // Each point's block is a cache line longer than it need be, or all 36 would share one cache set.
  i64 input_stride() const { return chunks * tiles * DEPTH + 16; }
  i64 sum_stride() const { return tiles * (has_few() ? COLS : OUTPUTS) + 16; }
  i64 shared_floats() const { return POINTS * (has_few() ? input_stride() : taps * inputs * outputs); }
  i64 thread_floats() const {
    if (has_few()) return POINTS * (sum_stride() + SLICE_STRIDE) + SLICE * taps * 9 * COLS;
    return std::max(POINTS * (input_stride() + sum_stride()), inputs * taps * 9 * COLS);
  }
};

// One input channel's 3x3 weights for a panel of outputs, to its 36 points.
inline void transform_weights(const float* packed, float* to, i64 point_stride) {
  for (i64 lane = 0; lane < COLS; lane += LANES) {
    Vector g[9], u[POINTS];
    for (int i = 0; i < 9; i++) g[i] = load_vector(packed + i * COLS + lane);
    both_axes<3, 6, spread_weight>(g, u);
    for (int p = 0; p < POINTS; p++) store_vector(to + p * point_stride + lane, u[p]);
  }
}

// Laid out in the order of use: [block of outputs][point][chunk][panel][depth][COLS].
void transform_panel(const Plan& plan, const T* weight, i64 output, float* packed, float* weights) {
  const i64 row = plan.inputs * plan.taps * 9, first = output / OUTPUTS * OUTPUTS;
  const i64 width = std::min(OUTPUTS, plan.outputs - first), point_stride = plan.taps * plan.inputs * width;
  pack_rows(weight + output * row, row, COLS, row, packed);
  for (i64 tap = 0; tap < plan.taps; tap++)
    for (i64 c = 0; c < plan.inputs; c++) {
      const i64 start = c / DEPTH * DEPTH, depth = std::min(DEPTH, plan.inputs - start);
      float* to = weights + POINTS * plan.taps * plan.inputs * first + (tap * plan.inputs + start) * width;
      transform_weights(packed + (c * plan.taps + tap) * 9 * COLS, to + (output - first) * depth + (c - start) * COLS, point_stride);
    }
}

// The input around tile `index`, to row `t` of each point's block. A tile past the last one is zeros.
inline void transform_tile(const Plan& plan, const T* const* frames, const T* zeros, i64 tap, i64 index, i64 t, float* spread) {
  const i64 at = index % plan.in_image, top = at / plan.across * 4 - 1, left = at % plan.across * 4 - 1;
  const i64 stride = plan.input_stride();
  const T *frame = index < plan.total ? frames[index / plan.in_image * plan.taps + tap] : nullptr, *pixels[POINTS];
  for (i64 p = 0; p < POINTS; p++) {
    const i64 y = top + p / 6, x = left + p % 6;
    const bool inside = frame && y >= 0 && y < plan.height && x >= 0 && x < plan.width;
    pixels[p] = inside ? frame + ((y >> plan.zoom) * (plan.width >> plan.zoom) + (x >> plan.zoom)) * plan.inputs : zeros;
  }
  for (i64 c = 0; c < plan.inputs; c += LANES) {
    Vector d[POINTS], v[POINTS];
    for (int p = 0; p < POINTS; p++) d[p] = load_vector(pixels[p] + c);
    both_axes<6, 6, spread_input>(d, v);
    float* to = spread + ((tap * (plan.chunks / plan.taps) + c / DEPTH) * plan.tiles + t) * DEPTH + c % DEPTH;
    for (int p = 0; p < POINTS; p++) store_vector(to + p * stride, v[p]);
  }
}

// Tile `index` of a panel of outputs, from its 36 sums.
inline void write_tile(const Plan& plan, const float* sums, const T* bias, T* out, i64 index, i64 output) {
  const i64 at = index % plan.in_image, top = at / plan.across * 4, left = at % plan.across * 4;
  const i64 stride = plan.sum_stride(), width = plan.width, outputs = plan.outputs;
  const i64 rows = std::min<i64>(4, plan.height - top), columns = std::min<i64>(4, width - left);
  T* corner = out + ((index / plan.in_image * plan.height + top) * width + left) * outputs + output;
  for (i64 lane = 0; lane < COLS; lane += LANES) {
    Vector m[POINTS], y[16];
    for (int p = 0; p < POINTS; p++) m[p] = load_vector(sums + p * stride + lane);
    both_axes<6, 4, gather_output>(m, y);
    const Vector offset = bias ? load_vector(bias + output + lane) : Vector{};
    for (i64 i = 0; i < rows; i++)
      for (i64 j = 0; j < columns; j++) store_vector(corner + (i * width + j) * outputs + lane, y[i * 4 + j] + offset);
  }
}

// The threads share the transformed weights, and each takes runs of tiles.
void by_tiles(const Plan& plan, const T* const* frames, const T* zeros, const T* weight, const T* bias, T* out, float* weights,
              float* spread) {
  const i64 threads = omp_get_num_threads(), tasks = ceil_div(ceil_div(plan.total, plan.tiles), threads) * threads;
  const i64 share = ceil_div(ceil_div(plan.total, tasks), ROWS) * ROWS, input_stride = plan.input_stride(), sum_stride = plan.sum_stride();
  float* sums = spread + POINTS * input_stride;
#pragma omp for
  for (i64 output = 0; output < plan.outputs; output += COLS) transform_panel(plan, weight, output, spread, weights);
#pragma omp for schedule(dynamic)
  for (i64 first = 0; first < plan.total; first += share) {
    const i64 count = std::min(share, plan.total - first), rows = ceil_div(count, ROWS) * ROWS;
    for (i64 tap = 0; tap < plan.taps; tap++)
      for (i64 t = 0; t < rows; t++) transform_tile(plan, frames, zeros, tap, first + t, t, spread);
    const float* panel = weights;
    for (i64 block = 0; block < plan.outputs; block += OUTPUTS) {
      const i64 columns = std::min(OUTPUTS, plan.outputs - block);
      for (i64 p = 0; p < POINTS; p++)
        for (i64 chunk = 0; chunk < plan.chunks; chunk++) {
          const i64 depth = std::min(DEPTH, plan.inputs - chunk % (plan.chunks / plan.taps) * DEPTH);
          const float* a = spread + p * input_stride + chunk * plan.tiles * DEPTH;
          for (i64 n = 0; n < columns; n += COLS, panel += depth * COLS)
            for (i64 m = 0; m < rows; m += ROWS)
              tile<DEPTH>(a + m * DEPTH, panel, depth, sums + p * sum_stride + n * plan.tiles + m * COLS, COLS, chunk > 0,
                          (const char*)(panel + depth * COLS + m / ROWS * depth * COLS / 16));
        }
      for (i64 n = 0; n < columns; n += COLS)
        for (i64 t = 0; t < count; t++) write_tile(plan, sums + n * plan.tiles + t * COLS, bias, out, first + t, block + n);
    }
  }
}

// The threads share the transformed input, and each takes panels of outputs.
void by_outputs(const Plan& plan, const T* const* frames, const T* zeros, const T* weight, const T* bias, T* out, float* spread,
                float* sums) {
  const i64 row = plan.inputs * plan.taps * 9, input_stride = plan.input_stride(), sum_stride = plan.sum_stride();
  float *slice = sums + POINTS * sum_stride, *packed = slice + POINTS * SLICE_STRIDE;
#pragma omp for collapse(2)
  for (i64 tap = 0; tap < plan.taps; tap++)
    for (i64 t = 0; t < plan.tiles; t++) transform_tile(plan, frames, zeros, tap, t, t, spread);
#pragma omp for schedule(dynamic)
  for (i64 output = 0; output < plan.outputs; output += COLS) {
    for (i64 start = 0; start < plan.inputs; start += SLICE) {
      const i64 depth = std::min(SLICE, plan.inputs - start);
      pack_rows(weight + output * row + start * plan.taps * 9, row, COLS, depth * plan.taps * 9, packed);
      for (i64 tap = 0; tap < plan.taps; tap++) {
        for (i64 c = 0; c < depth; c++) transform_weights(packed + (c * plan.taps + tap) * 9 * COLS, slice + c * COLS, SLICE_STRIDE);
        const float* a = spread + (tap * (plan.chunks / plan.taps) + start / DEPTH) * plan.tiles * DEPTH + start % DEPTH;
        for (i64 p = 0; p < POINTS; p++)
          for (i64 m = 0; m < plan.tiles; m += ROWS)
            tile<DEPTH>(a + p * input_stride + m * DEPTH, slice + p * SLICE_STRIDE, depth, sums + p * sum_stride + m * COLS, COLS,
                        start + tap > 0, (const char*)(slice + (p + 1) * SLICE_STRIDE));
      }
    }
    for (i64 t = 0; t < plan.total; t++) write_tile(plan, sums + t * COLS, bias, out, t, output);
  }
}

inline __m256 silu(__m256 x) { return gelu(x, 1, 0); }

}  // namespace

extern "C" {

i64 convolve_scratch(i64 images, i64 height, i64 width, i64 taps, i64 inputs, i64 outputs, i64 zoom, i64 threads) {
  const Plan plan(images, height, width, taps, inputs, outputs, zoom);
  return plan.shared_floats() + threads * plan.thread_floats();
}

// A 3x3 convolution with a border of zeros. Output image n is computed from frames[n * taps ...], where null is a
// frame of zeros. With `zoom` = 1 the input is half the size, and is read as if each pixel were doubled.
// The weight is [output][input][tap][3][3]. Inputs are a multiple of 16, and outputs of COLS.
void convolve(const T* const* frames, const T* weight, const T* bias, T* out, i64 images, i64 height, i64 width, i64 taps,
              i64 inputs, i64 outputs, i64 zoom, float* scratch, i64 threads) {
  const Plan plan(images, height, width, taps, inputs, outputs, zoom);
  const std::vector<T> zeros(inputs);
#pragma omp parallel num_threads(threads)
  {
    float* own = scratch + plan.shared_floats() + omp_get_thread_num() * plan.thread_floats();
    (plan.has_few() ? by_outputs : by_tiles)(plan, frames, zeros.data(), weight, bias, out, scratch, own);
  }
}

// SiLU of GroupNorm, for one image. Channels are a multiple of 8.
void group_norm_silu(const T* x, const float* weight, const float* bias, T* out, i64 pixels, i64 channels, i64 groups,
                     float eps, i64 threads) {
  // Sums are taken about a pivot and in short runs, so that neither a large mean nor a large image costs precision.
  constexpr i64 RUN = 64;
  std::vector<float> pivot(channels), scale(channels), mean(channels);
  std::vector<double> moments(threads * 2 * channels);
  for (i64 c = 0; c < channels; c += 8) store(&pivot[c], load(x + (pixels / 2 + pixels / 7) * channels + c));
#pragma omp parallel for schedule(static) num_threads(threads)
  for (i64 start = 0; start < pixels; start += RUN) {
    double* own = &moments[omp_get_thread_num() * 2 * channels];
    for (i64 c = 0; c < channels; c += 8) {
      __m256 sum = splat(0), squares = splat(0);
      for (i64 p = start; p < std::min(pixels, start + RUN); p++) {
        const __m256 y = load(x + p * channels + c) - load(&pivot[c]);
        sum += y, squares += y * y;
      }
      for (int i = 0; i < 8; i++) own[c + i] += sum[i], own[channels + c + i] += squares[i];
    }
  }
  for (i64 size = channels / groups, first = 0; first < channels; first += size) {
    double sum = 0, squares = 0;
    for (i64 c = first; c < first + size; c++) {
      const double shift = (double)pivot[c] - pivot[first];
      sum += pixels * shift, squares += pixels * shift * shift;
      for (const double* own = &moments[c]; own < &moments[c] + threads * 2 * channels; own += 2 * channels)
        sum += own[0], squares += own[channels] + 2 * shift * own[0];
    }
    const double centre = sum / (size * pixels), variance = squares / (size * pixels) - centre * centre;
    for (i64 c = first; c < first + size; c++)
      mean[c] = pivot[first] + centre, scale[c] = weight[c] / std::sqrt((variance < 0 ? 0 : variance) + eps);
  }
#pragma omp parallel for num_threads(threads)
  for (i64 p = 0; p < pixels; p++)
    for (i64 c = 0; c < channels; c += 8)
      store(out + p * channels + c, silu((load(x + p * channels + c) - load(&mean[c])) * load(&scale[c]) + load(bias + c)));
}

// SiLU of each pixel over its root mean square, times the weight. Channels are a multiple of 8.
void pixel_norm_silu(const T* x, const float* weight, T* out, i64 pixels, i64 channels, float least, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 p = 0; p < pixels; p++) {
    const T* from = x + p * channels;
    __m256 squares = splat(0);
    for (i64 c = 0; c < channels; c += 8) squares += load(from + c) * load(from + c);
    const __m256 inverse = splat(1 / std::max(std::sqrt(sum_of(squares) / channels), least));
    for (i64 c = 0; c < channels; c += 8) store(out + p * channels + c, silu(load(from + c) * inverse * load(weight + c)));
  }
}
}
