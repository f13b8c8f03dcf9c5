// What the kernels in fp32 arithmetic share. They are built once for each ELEMENT: float32, bfloat16 or float16.
// All is AVX2 but what uses Vector, which is twice as wide in a build for AVX-512.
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

// The register tile is ROWS by two vectors. The right operand is packed in panels laid out [depth][COLS].
#ifdef __AVX512F__
using Vector = __m512_u;
constexpr i64 ROWS = 12, COLS = 32;
inline Vector multiply_add(float a, Vector b, Vector c) { return _mm512_fmadd_ps(_mm512_set1_ps(a), b, c); }
#else
using Vector = __m256_u;
constexpr i64 ROWS = 6, COLS = 16;
inline Vector multiply_add(float a, Vector b, Vector c) { return _mm256_fmadd_ps(_mm256_set1_ps(a), b, c); }
#endif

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

#ifdef __AVX512F__
inline Vector load_vector(const float* p) { return _mm512_loadu_ps(p); }
inline Vector load_vector(const float16* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }
inline Vector load_vector(const bfloat16* p) {
  return (Vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p)), 16);
}
inline void store_vector(float* p, Vector x) { _mm512_storeu_ps(p, x); }
inline void store_vector(float16* p, Vector x) { _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
inline void store_vector(bfloat16* p, Vector x) {
  const __v16su bits = (__v16su)x, to_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const __m512i kept = _mm512_mask_set1_epi32((__m512i)to_even, _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q), 0xffff);  // NaN stays NaN
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtepi32_epi16(kept));
}
#else
template <class Element>
inline Vector load_vector(const Element* p) { return load(p); }
template <class Element>
inline void store_vector(Element* p, Vector x) { store(p, x); }
#endif
constexpr i64 LANES = sizeof(Vector) / sizeof(float);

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
  Vector sum[ROWS][2] = {};
  for (int r = 0; r < ROWS; r++)
    for (int n = 0; n < COLS; n += 16) _mm_prefetch(c + r * ldc + n, _MM_HINT_T0);
  for (const float* end = a + depth; a < end; ahead += 64) {
    _mm_prefetch(ahead, _MM_HINT_T1);
#pragma GCC unroll 4
    for (int k = 0; k < 16; k++, a++, panel += COLS) {
      const Vector left = ((const Vector*)panel)[0], right = ((const Vector*)panel)[1];
#pragma GCC unroll 12
      for (int r = 0; r < ROWS; r++) {
        sum[r][0] = multiply_add(a[r * LDA], left, sum[r][0]);
        sum[r][1] = multiply_add(a[r * LDA], right, sum[r][1]);
      }
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < ROWS; r++) {
    Vector* to = (Vector*)(c + r * ldc);
    to[0] = add ? sum[r][0] + to[0] : sum[r][0], to[1] = add ? sum[r][1] + to[1] : sum[r][1];
  }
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
template <class Element>
void pack_rows(const Element* source, i64 stride, i64 cols, i64 depth, float* panel) {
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

}  // namespace
