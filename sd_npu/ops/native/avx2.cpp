// Kernels for x86 CPUs with AVX2, built once for each ELEMENT: float32, bfloat16 or float16. All arithmetic is fp32.
// Weights are read where they lie: a cache-sized tile at a time is widened and repacked, never the whole matrix.
#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

using i64 = int64_t;
using float32 = float;
enum class bfloat16 : uint16_t {};
enum class float16 : uint16_t {};
using T = ELEMENT;

namespace {

// The register tile: 12 accumulators. The right operand is packed in panels laid out [depth][COLS].
constexpr i64 ROWS = 6, COLS = 16;

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
inline __m256 splat(float x) { return _mm256_set1_ps(x); }
inline __m128i load_halves(const void* p) { return _mm_loadu_si128((const __m128i*)p); }

inline __m256 load(const float* p) { return _mm256_loadu_ps(p); }
inline __m256 load(const float16* p) { return _mm256_cvtph_ps(load_halves(p)); }
inline __m256 load(const bfloat16* p) { return (__m256)_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(p)), 16); }

inline void store(float* p, __m256 x) { _mm256_storeu_ps(p, x); }
inline void store(float16* p, __m256 x) { _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline void store(bfloat16* p, __m256 x) {
  const __v8su bits = (__v8su)x, to_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const __m256i kept = (__m256i)(to_even | (__v8su)_mm256_cmp_ps(x, x, _CMP_UNORD_Q) >> 16);  // NaN stays NaN
  _mm_storeu_si128((__m128i*)p, _mm_packus_epi32(_mm256_castsi256_si128(kept), _mm256_extracti128_si256(kept, 1)));
}

// Every lane becomes the sum, or the maximum, of all eight.
template <class Combine>
inline __m256 across(__m256 x, Combine combine) {
  x = combine(x, _mm256_permute2f128_ps(x, x, 1));
  x = combine(x, _mm256_permute_ps(x, 0x4e));
  return combine(x, _mm256_permute_ps(x, 0xb1));
}
inline float sum_of(__m256 x) { return across(x, [](__m256 a, __m256 b) { return a + b; })[0]; }
inline float max_of(__m256 x) { return across(x, [](__m256 a, __m256 b) { return _mm256_max_ps(a, b); })[0]; }

// 2^x to 2e-7 relative, for x < 128. Zero below 2^-64, so that no product of it is subnormal, and slow. NaN stays NaN.
inline __m256 exp2(__m256 x) {
  const __m256 magic = splat(0x1.8p23f + 127), shifted = x + magic, f = x - (shifted - magic);
  __m256 p = _mm256_fmadd_ps(splat(1.32647272e-3f), f, splat(9.67151299e-3f));
  p = _mm256_fmadd_ps(p, f, splat(5.55073358e-2f));
  p = _mm256_fmadd_ps(p, f, splat(2.40222424e-1f));
  p = _mm256_fmadd_ps(p, f, splat(6.93147004e-1f));
  p = _mm256_fmadd_ps(p, f, splat(1.f)) * (__m256)_mm256_slli_epi32((__m256i)shifted, 23);
  return _mm256_andnot_ps(_mm256_cmp_ps(x, splat(-64.f), _CMP_LT_OQ), p);
}

// x * sigmoid(x * (a + b x^2)): both tanh GELU and fast GELU have this form.
inline __m256 gelu(__m256 x, float a, float b) {
  const __m256 power = x * _mm256_fmadd_ps(x * splat(-b * M_LOG2E), x, splat(-a * M_LOG2E));
  return _mm256_andnot_ps(_mm256_cmp_ps(power, splat(64.f), _CMP_GT_OQ), x / (splat(1.f) + exp2(power)));
}

// c[ROWS][COLS] (+)= a[ROWS][depth] * panel. `ahead` is fetched into the cache meanwhile, a line every 16 of depth.
template <i64 LDA>
inline void tile(const float* a, const float* panel, i64 depth, float* c, i64 ldc, bool add, const char* ahead) {
  __m256 sum[ROWS][2] = {};
  for (int r = 0; r < ROWS; r++) _mm_prefetch(c + r * ldc, _MM_HINT_T0);
  for (const float* end = a + depth; a < end; ahead += 64) {
    _mm_prefetch(ahead, _MM_HINT_T1);
#pragma GCC unroll 4
    for (int k = 0; k < 16; k++, a++, panel += COLS) {
      const __m256 left = load(panel), right = load(panel + 8);
#pragma GCC unroll 6
      for (int r = 0; r < ROWS; r++) {
        const __m256 x = _mm256_broadcast_ss(a + r * LDA);
        sum[r][0] = _mm256_fmadd_ps(x, left, sum[r][0]);
        sum[r][1] = _mm256_fmadd_ps(x, right, sum[r][1]);
      }
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < ROWS; r++)
    for (int v = 0; v < 2; v++) store(c + r * ldc + 8 * v, add ? sum[r][v] + load(c + r * ldc + 8 * v) : sum[r][v]);
}

// Widens `rows` rows for the left operand, and pads them with zeros to whole tiles.
template <i64 LDA>
inline void copy_rows(const T* source, i64 stride, i64 rows, i64 depth, float* a) {
  for (i64 r = 0; r < ceil_div(rows, ROWS) * ROWS; r++)
    for (i64 k = 0; k < depth; k += 8) store(a + r * LDA + k, r < rows ? load(source + r * stride + k) : splat(0));
}

inline void transpose(__m256 (&m)[8]) {
  __m256 t[8], u[8];
  for (int i = 0; i < 8; i += 2) {
    t[i] = _mm256_unpacklo_ps(m[i], m[i + 1]);
    t[i + 1] = _mm256_unpackhi_ps(m[i], m[i + 1]);
  }
  for (int i = 0; i < 8; i += 4)
    for (int j = 0; j < 2; j++) {
      u[i + 2 * j] = _mm256_shuffle_ps(t[i + j], t[i + j + 2], 0x44);
      u[i + 2 * j + 1] = _mm256_shuffle_ps(t[i + j], t[i + j + 2], 0xee);
    }
  for (int i = 0; i < 4; i++) {
    m[i] = _mm256_permute2f128_ps(u[i], u[i + 4], 0x20);
    m[i + 4] = _mm256_permute2f128_ps(u[i], u[i + 4], 0x31);
  }
}

// A panel whose columns are the first `cols` rows of `source` (weights, keys). Missing columns are zero.
void pack_rows(const T* source, i64 stride, i64 cols, i64 depth, float* panel) {
  for (i64 n = 0; n < COLS; n += 8)
    for (i64 k = 0; k < depth; k += 8) {
      __m256 m[8];
      for (int i = 0; i < 8; i++) {
        _mm_prefetch(source + (n + i + 8) * stride + k, _MM_HINT_T1);
        m[i] = n + i < cols ? load(source + (n + i) * stride + k) : splat(0);
      }
      transpose(m);
      for (int i = 0; i < 8; i++) store(panel + (k + i) * COLS + n, m[i]);
    }
}

// Linear layers: a BLOCK_N x BLOCK_K tile of the weight stays in L2 while up to BLOCK_M rows pass by.
constexpr i64 BLOCK_M = 1536, BLOCK_N = 256, BLOCK_K = 256;
constexpr i64 LINEAR_SCRATCH = (BLOCK_K + BLOCK_M) * BLOCK_N * sizeof(float);

// Attention: QUERIES rows meet KEYS keys at a time, with a running maximum and sum.
constexpr i64 QUERIES = 96, KEYS = 256, MAX_HEAD = 256, QUERY_STRIDE = MAX_HEAD + 16;

// Turns a row of scores into weights, and rescales what earlier keys gave if the maximum rose.
inline void soften(float* scores, i64 keys, i64 padded, float scale, float& top, float& total, float* mixed, i64 head) {
  std::fill(scores + keys, scores + padded, -INFINITY);
  __m256 tops = splat(top), sum = splat(0);
  for (i64 j = 0; j < padded; j += 16) tops = _mm256_max_ps(tops, _mm256_max_ps(load(scores + j), load(scores + j + 8)));
  const float new_top = max_of(tops);
  for (i64 j = 0; j < padded; j += 8) {
    const __m256 weights = exp2((load(scores + j) - splat(new_top)) * splat(scale));
    store(scores + j, weights);
    sum += weights;
  }
  if (new_top != top) {
    const __m256 decay = exp2(splat((top - new_top) * scale));
    for (i64 d = 0; d < head; d += 8) store(mixed + d, load(mixed + d) * decay);
    total *= decay[0];
    top = new_top;
  }
  total += sum_of(sum);
}

// `keys` and `values` hold, for each run of KEYS keys, its panels.
void attend(const T* q, i64 stride, i64 rows, const float* keys, const float* values, i64 length, i64 head, float scale,
            T* out) {
  alignas(64) float queries[QUERIES * QUERY_STRIDE], mixed[QUERIES * MAX_HEAD], scores[ROWS * KEYS];
  float top[QUERIES], total[QUERIES] = {};
  std::fill_n(top, QUERIES, -INFINITY);
  std::fill_n(mixed, QUERIES * head, 0.f);
  copy_rows<QUERY_STRIDE>(q, stride, rows, head, queries);
  for (i64 start = 0; start < length; start += KEYS, keys += KEYS * head, values += KEYS * head) {
    const i64 count = std::min(KEYS, length - start), padded = ceil_div(count, COLS) * COLS;
    for (i64 m = 0; m < rows; m += ROWS) {
      for (i64 j = 0; j < count; j += COLS)
        tile<QUERY_STRIDE>(queries + m * QUERY_STRIDE, keys + j * head, head, scores + j, KEYS, false, (char*)scores);
      for (i64 r = m; r < m + ROWS; r++)
        soften(scores + (r - m) * KEYS, count, padded, scale, top[r], total[r], mixed + r * head, head);
      for (i64 d = 0; d < head; d += COLS)
        tile<KEYS>(scores, values + d * KEYS, padded, mixed + m * head + d, head, true, (char*)scores);
    }
  }
  for (i64 r = 0; r < rows; r++)
    for (i64 d = 0; d < head; d += 8) store(out + r * stride + d, load(mixed + r * head + d) / splat(total[r]));
}

}  // namespace

// The same functions as avx512_bf16.cpp, which documents them.
extern "C" {

i64 linear_scratch(i64 threads) { return threads * LINEAR_SCRATCH; }

void linear(const T* const* inputs, const i64* widths, i64 parts, const T* weight, const T* bias, T* out, i64 M, i64 N,
            i64 K, float gelu_a, float gelu_b, char* scratch, i64 threads) {
  const i64 column_blocks = ceil_div(N, BLOCK_N);
  const i64 wanted = std::max(ceil_div(M, BLOCK_M), ceil_div(2 * threads, column_blocks));
  const i64 block_m = ceil_div(ceil_div(M, wanted), ROWS) * ROWS;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (i64 task = 0; task < ceil_div(M, block_m) * column_blocks; task++) {
    alignas(64) float strip[ROWS * BLOCK_K];
    float* panels = (float*)(scratch + omp_get_thread_num() * LINEAR_SCRATCH);
    float* sums = panels + BLOCK_N * BLOCK_K;
    const i64 m0 = task / column_blocks * block_m, rows = std::min(block_m, M - m0);
    const i64 n0 = task % column_blocks * BLOCK_N, cols = std::min(BLOCK_N, N - n0);
    for (i64 part = 0, done = 0; part < parts; part++)
      for (i64 k = 0, lda = widths[part]; k < lda; k += BLOCK_K) {
        const i64 depth = std::min(BLOCK_K, lda - k);
        for (i64 n = 0; n < cols; n += COLS) pack_rows(weight + (n0 + n) * K + done, K, cols - n, depth, panels + n * depth);
        const bool first = done == 0, last = (done += depth) == K;
        for (i64 m = 0; m < rows; m += ROWS) {
          const i64 height = std::min(ROWS, rows - m);
          const T* a = inputs[part] + (m0 + m) * lda + k;
          float* c = sums + (first && last ? 0 : m * BLOCK_N);
          copy_rows<BLOCK_K>(a, lda, height, depth, strip);
          for (i64 n = 0; n < cols; n += COLS) {
            const T* next_row = a + (ROWS + n / COLS % ROWS) * lda;
            tile<BLOCK_K>(strip, panels + n * depth, depth, c + n * ROWS, COLS, !first, (const char*)next_row);
          }
          if (!last) continue;
          for (i64 r = 0; r < height; r++)
            for (i64 n = 0; n < cols; n += 8) {
              __m256 y = load(c + n / COLS * COLS * ROWS + r * COLS + n % COLS);
              if (bias) y += load(bias + n0 + n);
              store(out + (m0 + m + r) * N + n0 + n, gelu_a ? gelu(y, gelu_a, gelu_b) : y);
            }
        }
      }
  }
}

i64 attention_scratch(i64 length, i64 head, i64 threads) {
  return threads * 2 * ceil_div(length, KEYS) * KEYS * head * sizeof(float);
}

void attention(const T* q, const T* k, const T* v, T* out, i64 batch, i64 queries, i64 length, i64 heads, i64 head,
               float scale, char* scratch, i64 threads) {
  const i64 stride = heads * head;
  const i64 shares = ceil_div(4 * threads, batch * heads), share = ceil_div(ceil_div(queries, shares), QUERIES) * QUERIES;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (i64 task = 0; task < batch * heads * shares; task++) {
    const i64 b = task / shares / heads, h = task / shares % heads, begin = task % shares * share;
    if (begin >= queries) continue;
    float* keys = (float*)(scratch + omp_get_thread_num() * attention_scratch(length, head, 1));
    float* values = keys + ceil_div(length, KEYS) * KEYS * head;
    const i64 source = b * length * stride + h * head;
    for (i64 j = 0; j < length; j += COLS) pack_rows(k + source + j * stride, stride, length - j, head, keys + j * head);
    for (i64 j = 0; j < ceil_div(length, COLS) * COLS; j++)
      for (i64 d = 0; d < head; d += 8) {
        float* panel = values + (j / KEYS * head + d / COLS * COLS) * KEYS;
        store(panel + j % KEYS * COLS + d % COLS, j < length ? load(v + source + j * stride + d) : splat(0));
      }
    for (i64 m = begin; m < std::min(queries, begin + share); m += QUERIES) {
      const i64 at = (b * queries + m) * stride + h * head;
      attend(q + at, stride, std::min(QUERIES, queries - m), keys, values, length, head, scale * M_LOG2E, out + at);
    }
  }
}

void norm_rope(const T* x, const T* weight, float eps, const float* cos, const float* sin, T* out, i64 batch, i64 tokens,
               i64 offset, i64 total, i64 heads, i64 head, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 row = 0; row < batch * tokens; row++) {
    const i64 position = offset + row % tokens;
    const T* from = x + row * heads * head;
    T* to = out + (row / tokens * total + position) * heads * head;
    for (i64 h = 0; h < heads; h++, from += head, to += head) {
      __m256 squares = splat(0);
      for (i64 d = 0; d < head; d += 8) squares = _mm256_fmadd_ps(load(from + d), load(from + d), squares);
      const __m256 inverse = splat(1.f / std::sqrt(sum_of(squares) / head + eps));
      for (i64 d = 0; d < head; d += 8) {
        __m256 y = load(from + d) * inverse * load(weight + d);
        if (cos) {
          const __m256 swapped = _mm256_permute_ps(y, 0xb1) * load(sin + position * head + d);
          y = _mm256_fmaddsub_ps(y, load(cos + position * head + d), swapped);
        }
        store(to + d, y);
      }
    }
  }
}
}
