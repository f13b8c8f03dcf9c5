// Quantised linear layers for x86 CPUs: rotate and quantise activations, multiply and scale back, or widen a weight.
#include <cstring>

#include "fp32.h"

namespace {

// Without VNNI, pairs of products are summed in 16 bits. An unsigned weight times a 7-bit activation just fits, twice.
#ifdef __AVX512BW__
using Sums = __m512i;
constexpr i64 INT_ROWS = 12;
inline Sums four_bytes(int32_t a) { return _mm512_set1_epi32(a); }
inline Sums dot_add(Sums w, Sums a, Sums sum) {
#ifdef __AVX512VNNI__
  return _mm512_dpbusd_epi32(sum, w, a);
#else
  return _mm512_add_epi32(sum, _mm512_madd_epi16(_mm512_maddubs_epi16(w, a), _mm512_set1_epi16(1)));
#endif
}
#else
using Sums = __m256i;
constexpr i64 INT_ROWS = 5;
inline Sums four_bytes(int32_t a) { return _mm256_set1_epi32(a); }
inline Sums dot_add(Sums w, Sums a, Sums sum) {
  return _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(w, a), _mm256_set1_epi16(1)));
}
#endif

// Depths count words of four bytes. A BLOCK_N x BLOCK_K tile of the weight stays in L2 while BLOCK_M rows pass by.
constexpr i64 BLOCK_M = 1560, BLOCK_N = 256, BLOCK_K = 256;
constexpr i64 SCRATCH = (BLOCK_K + BLOCK_M) * BLOCK_N * sizeof(int32_t);
constexpr int WEIGHT_OFFSET = 128;

// c[INT_ROWS][COLS] (+)= a[INT_ROWS][depth] * panel.
__attribute__((noinline)) void int_tile(const int32_t* a, const Sums* panel, i64 depth, Sums* c, bool add) {
  Sums sum[INT_ROWS][2];
#pragma GCC unroll 12
  for (int r = 0; r < INT_ROWS; r++) sum[r][0] = add ? c[2 * r] : Sums{}, sum[r][1] = add ? c[2 * r + 1] : Sums{};
  for (const int32_t* end = a + depth; a < end; a++, panel += 2) {
    const Sums left = panel[0], right = panel[1];
#pragma GCC unroll 12
    for (int r = 0; r < INT_ROWS; r++) {
      const Sums x = four_bytes(a[r * BLOCK_K]);
      sum[r][0] = dot_add(left, x, sum[r][0]), sum[r][1] = dot_add(right, x, sum[r][1]);
      asm("" : "+v"(sum[r][0]), "+v"(sum[r][1]));  // or GCC copies and spills the sums
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < INT_ROWS; r++) c[2 * r] = sum[r][0], c[2 * r + 1] = sum[r][1];
}

struct Output {
  const float *token_scales, *channel_scales;
  const T* bias;
  T* values;
  i64 width;
  float gelu_a, gelu_b;

  void finish(const int32_t* sums, int32_t excess, i64 m, i64 n) const {
    const __m256i exact = _mm256_sub_epi32(_mm256_loadu_si256((const __m256i*)sums), _mm256_set1_epi32(excess));
    __m256 y = _mm256_cvtepi32_ps(exact) * splat(token_scales[m]) * load(channel_scales + n);
    if (bias) y += load(bias + n);
    store(values + m * width + n, gelu_a ? gelu(y, gelu_a, gelu_b) : y);
  }
};

// The Walsh-Hadamard transform of x * signs, in place.
template <int SIZE>
inline void rotate(float* x, const float* signs) {
  constexpr int VECTORS = SIZE / 8;
  __m256 v[VECTORS];
#pragma GCC unroll 16
  for (int i = 0; i < VECTORS; i++) {
    __m256 y = load(x + 8 * i) * load(signs + 8 * i);
    y = _mm256_fmadd_ps(y, _mm256_setr_ps(1, -1, 1, -1, 1, -1, 1, -1), _mm256_permute_ps(y, 0xb1));
    y = _mm256_fmadd_ps(y, _mm256_setr_ps(1, 1, -1, -1, 1, 1, -1, -1), _mm256_permute_ps(y, 0x4e));
    v[i] = _mm256_fmadd_ps(y, _mm256_setr_ps(1, 1, 1, 1, -1, -1, -1, -1), _mm256_permute2f128_ps(y, y, 1));
  }
#pragma GCC unroll 4
  for (int gap = 1; gap < VECTORS; gap *= 2)
#pragma GCC unroll 16
    for (int i = 0; i < VECTORS; i++)
      if (!(i & gap)) {
        const __m256 other = v[i + gap];
        v[i + gap] = v[i] - other, v[i] += other;
      }
#pragma GCC unroll 16
  for (int i = 0; i < VECTORS; i++) store(x + 8 * i, v[i]);
}

// Rotates each `group` (32, 64 or 128) of a row's K channels, rounds them to +-levels, and returns their scale.
float quantize_row(float* row, i64 K, const float* signs, i64 group, float levels, int8_t* values) {
  const auto rotate_group = group == 128 ? rotate<128> : group == 64 ? rotate<64> : rotate<32>;
  __m256 top = splat(0), poison = splat(0);
  for (i64 k = 0; k < K; k += group) {
    rotate_group(row + k, signs);
    poison += load(row + k) - load(row + k);  // a non-finite input has reached its whole group
    __m256 group_top = splat(0);
    for (i64 j = k; j < k + group; j += 8) group_top = _mm256_max_ps(group_top, _mm256_andnot_ps(splat(-0.f), load(row + j)));
    top = _mm256_max_ps(top, group_top);
  }
  const float scale = std::max(max_of(top), 1e-30f) / levels;
  const auto rounded = [&, inverse = splat(1 / scale)](i64 k) { return _mm256_cvtps_epi32(load(row + k) * inverse); };
  for (i64 k = 0; k < K; k += 32) {
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(rounded(k), rounded(k + 8)),
                                             _mm256_packs_epi32(rounded(k + 16), rounded(k + 24)));
    const __m256i in_order = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i*)(values + k), in_order);
  }
  return scale + sum_of(poison);
}

}  // namespace

extern "C" {

// Joins the parts' rows, and quantises each. `scratch` holds K floats for each thread.
void quantize(const T* const* inputs, const i64* widths, i64 parts, const float* signs, i64 group, float levels,
              int8_t* values, float* scales, i64 M, i64 K, float* scratch, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 m = 0; m < M; m++) {
    float* row = scratch + omp_get_thread_num() * K;
    for (i64 part = 0, done = 0; part < parts; done += widths[part++])
      for (i64 k = 0; k < widths[part]; k += 8) store(row + done + k, load(inputs[part] + m * widths[part] + k));
    scales[m] = quantize_row(row, K, signs, group, levels, values + m * K);
  }
}

// `quantize` of layer_norm(x) * (1 + scale) + shift. Each run of `tokens` rows has a row of `shift` and of `scale`.
void norm_quantize(const T* x, const float* shift, const float* scale, i64 tokens, float eps, const float* signs, i64 group,
                   float levels, int8_t* values, float* scales, i64 M, i64 K, float* scratch, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 m = 0; m < M; m++) {
    float* row = scratch + omp_get_thread_num() * K;
    const T* from = x + m * K;
    __m256 sum = splat(0), squares = splat(0);
    for (i64 k = 0; k < K; k += 16) sum += load(from + k) + load(from + k + 8);
    const __m256 mean = splat(sum_of(sum) / K);
    for (i64 k = 0; k < K; k += 16) {
      const __m256 left = load(from + k) - mean, right = load(from + k + 8) - mean;
      squares += left * left + right * right;
    }
    const __m256 inverse = splat(1 / std::sqrt(sum_of(squares) / K + eps));
    for (i64 k = 0, at = m / tokens * K; k < K; k += 8) {
      const __m256 normed = (load(from + k) - mean) * inverse;
      store(row + k, normed + normed * load(scale + at + k) + load(shift + at + k));
    }
    scales[m] = quantize_row(row, K, signs, group, levels, values + m * K);
  }
}

// out[N][K] = values[N][K] * scales[N].
void widen_int8(const int8_t* values, const float* scales, T* out, i64 N, i64 K, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 n = 0; n < N; n++)
    for (i64 k = n * K; k < (n + 1) * K; k += 8) {
      const __m256i levels = _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)(values + k)));
      store(out + k, _mm256_cvtepi32_ps(levels) * splat(scales[n]));
    }
}

// out[N][K] = (nibble + offset) * scale, for values[K][N / 8] and [K / group][N] scales and offsets. `group` is 32 or 64.
void widen_int4(const int32_t* values, const T* scales, const T* offsets, T* out, i64 N, i64 K, i64 group, i64 threads) {
  constexpr i64 WORDS = 16, DEPTH = 512;  // a tile reads whole cache lines, and writes long runs
#pragma omp parallel for collapse(2) num_threads(threads)
  for (i64 k0 = 0; k0 < K; k0 += DEPTH)
    for (i64 n0 = 0; n0 < N; n0 += 8 * WORDS) {
      const i64 words = std::min(WORDS, (N - n0) / 8), depth = std::min(DEPTH, K - k0);
      alignas(64) int32_t columns[WORDS][DEPTH + 16];
      for (i64 k = 0; k < depth; k++) {
        const int32_t* row = values + ((k0 + k) * N + n0) / 8;
        _mm_prefetch(row + 2 * WORDS, _MM_HINT_T1);
        for (i64 j = 0; j < words; j++) columns[j][k] = row[j];
      }
      for (i64 j = 0; j < words; j++) {
        float slopes[DEPTH / 32][8], bases[DEPTH / 32][8];
        for (i64 g = 0; g < depth / group; g++) {
          const i64 at = (k0 / group + g) * N + n0 + 8 * j;
          store(slopes[g], load(scales + at)), store(bases[g], load(offsets + at));
        }
        for (int i = 0; i < 8; i++) {
          T* to = out + (n0 + 8 * j + i) * K + k0;
          for (i64 g = 0, k = 0; k < depth; g++)
            for (const __m256 slope = splat(slopes[g][i]), base = splat(bases[g][i]); k < (g + 1) * group; k += 8) {
              const __m256i levels = (__m256i)((__v8si)(*(const __v8su*)(columns[j] + k) << (28 - 4 * i)) >> 28);
              store(to + k, (_mm256_cvtepi32_ps(levels) + base) * slope);
            }
        }
      }
    }
}

i64 linear_scratch(i64 M, i64 threads) { return threads * SCRATCH + M * sizeof(int32_t); }

// out[M][N] = gelu(x[M][K] * weight[N][K] * scales + bias), for x within +-63 unless there is VNNI.
// `scratch` is aligned to 64 bytes.
void linear(const int8_t* x, const int8_t* weight, const float* token_scales, const float* channel_scales, const T* bias,
            T* out, i64 M, i64 N, float gelu_a, float gelu_b, i64 K, char* scratch, i64 threads) {
  const Output output{token_scales, channel_scales, bias, out, N, gelu_a, gelu_b};
  int32_t* excess = (int32_t*)(scratch + threads * SCRATCH);  // what making the weights unsigned adds to a row's sums
#pragma omp parallel for num_threads(threads)
  for (i64 m = 0; m < M; m++) {
    int32_t sum = 0;
    for (i64 k = 0; k < K; k++) sum += x[m * K + k];
    excess[m] = WEIGHT_OFFSET * sum;
  }
  const i64 words = K / 4, column_blocks = ceil_div(N, BLOCK_N);
  const i64 wanted = std::max(ceil_div(M, BLOCK_M), ceil_div(2 * threads, column_blocks));
  const i64 block_m = ceil_div(ceil_div(M, wanted), INT_ROWS) * INT_ROWS;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (i64 task = 0; task < ceil_div(M, block_m) * column_blocks; task++) {
    alignas(64) int32_t strip[INT_ROWS * BLOCK_K] = {};
    int32_t* panels = (int32_t*)(scratch + omp_get_thread_num() * SCRATCH);
    int32_t* sums = panels + BLOCK_N * BLOCK_K;
    const i64 m0 = task / column_blocks * block_m, rows = std::min(block_m, M - m0);
    const i64 n0 = task % column_blocks * BLOCK_N, cols = std::min(BLOCK_N, N - n0);
    for (i64 k = 0; k < words; k += BLOCK_K) {
      const i64 depth = std::min(BLOCK_K, words - k);
      for (i64 n = 0; n < cols; n += COLS) {
        Sums* panel = (Sums*)(panels + n * depth);
        pack_rows((const float*)weight + (n0 + n) * words + k, words, cols - n, depth, (float*)panel);  // moves bits
        for (i64 i = 0; i < 2 * depth; i++) panel[i] ^= four_bytes(0x01010101u * WEIGHT_OFFSET);
      }
      for (i64 m = 0; m < rows; m += INT_ROWS) {
        const i64 height = std::min(INT_ROWS, rows - m);
        const int8_t* a = x + (m0 + m) * K + 4 * k;
        for (i64 r = 0; r < height; r++) std::memcpy(strip + r * BLOCK_K, a + r * K, 4 * depth);
        int32_t* c = sums + m * BLOCK_N;
        for (i64 n = 0; n < cols; n += COLS) {
          for (i64 r = n / COLS; r < INT_ROWS; r += BLOCK_N / COLS)
            for (i64 at = 0; at < 4 * depth; at += 64) _mm_prefetch(a + (INT_ROWS + r) * K + at, _MM_HINT_T1);
          for (i64 at = 0; at < INT_ROWS * COLS; at += 16) _mm_prefetch(c + (n + COLS) * INT_ROWS + at, _MM_HINT_T1);
          int_tile(strip, (Sums*)(panels + n * depth), depth, (Sums*)(c + n * INT_ROWS), k > 0);
        }
        if (k + depth < words) continue;
        for (i64 r = 0; r < height; r++)
          for (i64 n = 0; n < cols; n += 8)
            output.finish(c + n / COLS * COLS * INT_ROWS + r * COLS + n % COLS, excess[m0 + m + r], m0 + m + r, n0 + n);
      }
    }
  }
}

// The end of `linear` for sums[M][N] that torch has computed. The rows of `out` are `stride` apart.
void scale_back(const int32_t* sums, const float* token_scales, const float* channel_scales, const T* bias, T* out, i64 M,
                i64 N, float gelu_a, float gelu_b, i64 stride, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 m = 0; m < M; m++) {
    // Short loops keep more values in flight than one long one. Locals spare reloads after each store.
    constexpr i64 RUN = 256;
    const __m256 token_scale = splat(token_scales[m]);
    const float a = gelu_a, b = gelu_b, *scales = channel_scales;
    const T* biases = bias;
    const int32_t* from = sums + m * N;
    T* to = out + m * stride;
    for (i64 first = 0, width = N; first < width; first += RUN) {
      __m256 run[RUN / 8];
      const i64 count = std::min(RUN, width - first) / 8;
      for (i64 i = 0, n = first; i < count; i++, n += 8) {
        run[i] = _mm256_cvtepi32_ps(_mm256_loadu_si256((const __m256i*)(from + n))) * token_scale * load(scales + n);
        if (biases) run[i] += load(biases + n);
      }
      if (a)
        for (i64 i = 0; i < count; i++) run[i] = gelu(run[i], a, b);
      for (i64 i = 0; i < count; i++) store(to + first + 8 * i, run[i]);
    }
  }
}
}
