// bf16 kernels for x86 CPUs with AVX-512 BF16. Sums and attention scores stay in fp32.
// Weights are read where they lie: a cache-sized tile at a time is repacked, never the whole matrix.
#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

using bf16 = uint16_t;
using i64 = int64_t;

namespace {

// The register tile: 24 accumulators. The right operand is packed in panels of COLS columns, laid out
// [depth / 2][COLS][2], which is what vdpbf16ps reads.
constexpr i64 ROWS = 6, COLS = 64;

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
inline __m512 splat(float x) { return _mm512_set1_ps(x); }
inline __mmask16 first_lanes(i64 n) { return n >= 16 ? 0xffff : n <= 0 ? 0 : (1u << n) - 1; }

inline __m512 load(const bf16* p) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p)), 16));
}

inline float widened(bf16 x) { return _mm_cvtss_f32(_mm_castsi128_ps(_mm_cvtsi32_si128(uint32_t(x) << 16))); }

inline void store(bf16* p, __m512 x) { _mm256_storeu_si256((__m256i*)p, (__m256i)_mm512_cvtneps_pbh(x)); }

// 2^x to 4e-6 relative. Zero for -inf; NaN stays NaN.
inline __m512 exp2(__m512 x) {
  x = _mm512_min_ps(splat(200.f), _mm512_max_ps(splat(-200.f), x));
  const __m512 f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  __m512 p = _mm512_fmadd_ps(splat(0.013426684f), f, splat(0.052242474f));
  p = _mm512_fmadd_ps(p, f, splat(0.24128021f));
  p = _mm512_fmadd_ps(p, f, splat(0.69304484f));
  return _mm512_scalef_ps(_mm512_fmadd_ps(p, f, splat(1.f)), x);
}

// x * sigmoid(x * (a + b x^2)): both tanh GELU and fast GELU have this form.
inline __m512 gelu(__m512 x, float a, float b) {
  const __m512 slope = _mm512_fmadd_ps(x * x, splat(-b * M_LOG2E), splat(-a * M_LOG2E));
  return x * _mm512_rcp14_ps(splat(1.f) + exp2(x * slope));
}

// c[R][16 * V] (+)= a[R][depth] * panel. `ahead` is fetched into the cache meanwhile, a line every 16 of depth.
template <int R, int V>
inline void tile(const bf16* a, i64 lda, const bf16* panel, i64 depth, float* c, i64 ldc, bool add, const bf16* ahead) {
  __m512 sum[R][V];
  for (int r = 0; r < R; r++)
    for (int v = 0; v < V; v++) sum[r][v] = add ? _mm512_loadu_ps(c + r * ldc + 16 * v) : _mm512_setzero_ps();
  for (i64 k0 = 0; k0 < depth; k0 += 16) {
    _mm_prefetch(ahead + 2 * k0, _MM_HINT_T1);
#pragma GCC unroll 1
    for (i64 k = k0; k < k0 + 16; k += 2) {
      __m512i b[V];
      for (int v = 0; v < V; v++) b[v] = _mm512_load_si512(panel + k * COLS + 32 * v);
      for (int r = 0; r < R; r++) {
        int32_t pair;
        std::memcpy(&pair, a + r * lda + k, 4);
        const __m512i both = _mm512_set1_epi32(pair);
        for (int v = 0; v < V; v++) sum[r][v] = _mm512_dpbf16_ps(sum[r][v], (__m512bh)both, (__m512bh)b[v]);
      }
    }
  }
  for (int r = 0; r < R; r++)
    for (int v = 0; v < V; v++) _mm512_storeu_ps(c + r * ldc + 16 * v, sum[r][v]);
}

// The tile for `rows` <= ROWS rows and a whole or half panel.
template <int R = ROWS, class... Args>
inline void multiply(i64 rows, i64 cols, Args... args) {
  if constexpr (R > 1)
    if (rows < R) return multiply<R - 1>(rows, cols, args...);
  cols > COLS / 2 ? tile<R, 4>(args...) : tile<R, 2>(args...);
}

inline void transpose(__m512i (&m)[16]) {
  __m512i t[16];
  for (int i = 0; i < 16; i += 2) {
    t[i] = _mm512_unpacklo_epi32(m[i], m[i + 1]);
    t[i + 1] = _mm512_unpackhi_epi32(m[i], m[i + 1]);
  }
  for (int i = 0; i < 16; i += 4)
    for (int j = 0; j < 2; j++) {
      m[i + 2 * j] = _mm512_unpacklo_epi64(t[i + j], t[i + j + 2]);
      m[i + 2 * j + 1] = _mm512_unpackhi_epi64(t[i + j], t[i + j + 2]);
    }
  for (int i = 0; i < 16; i += 8)
    for (int j = i; j < i + 4; j++) {
      t[j] = _mm512_shuffle_i32x4(m[j], m[j + 4], 0x88);
      t[j + 4] = _mm512_shuffle_i32x4(m[j], m[j + 4], 0xdd);
    }
  for (int j = 0; j < 8; j++) {
    m[j] = _mm512_shuffle_i32x4(t[j], t[j + 8], 0x88);
    m[j + 8] = _mm512_shuffle_i32x4(t[j], t[j + 8], 0xdd);
  }
}

// A panel whose columns are the first `cols` rows of `source` (weights, keys). Missing columns are zero.
void pack_rows(const bf16* source, i64 stride, i64 cols, i64 depth, bf16* panel) {
  for (i64 n = 0; n < COLS; n += 16)
    for (i64 k = 0; k < depth; k += 32) {
      __m512i m[16];
      for (int i = 0; i < 16; i++)
        m[i] = n + i < cols ? _mm512_loadu_si512(source + (n + i) * stride + k) : _mm512_setzero_si512();
      transpose(m);
      for (int i = 0; i < 16; i++) _mm512_store_si512(panel + (k + 2 * i) * COLS + 2 * n, m[i]);
    }
}

// A panel whose depth runs down the rows of `source` (values). Rows past `rows` are zero.
void pack_columns(const bf16* source, i64 stride, i64 cols, i64 rows, i64 depth, bf16* panel) {
  for (i64 k = 0; k < depth; k += 2)
    for (i64 n = 0; n < std::min(cols, COLS); n += 16) {
      auto row = [&](i64 r) { return r < rows ? (__m512i)load(source + r * stride + n) : _mm512_setzero_si512(); };
      _mm512_store_si512(panel + k * COLS + 2 * n, _mm512_srli_epi32(row(k), 16) | row(k + 1));
    }
}

// Linear layers: one deep panel of the weight stays in L2 while up to BLOCK_M rows pass by. A wider and shallower
// block is a tenth slower, since its sums must leave the registers more often.
constexpr i64 BLOCK_M = 2304, BLOCK_K = 4096;
constexpr i64 LINEAR_SCRATCH = COLS * BLOCK_K * 2 + BLOCK_M * COLS * 4;

// Attention: QUERIES rows meet KEYS keys at a time, with a running maximum and sum.
constexpr i64 QUERIES = 48, KEYS = 512, MAX_HEAD = 256, BLOCK = 128;

// Turns a row of scores into bf16 weights, and rescales what earlier keys gave if the maximum rose.
inline void soften(const float* scores, i64 keys, i64 padded, float scale, bf16* weights, float& top, float& total,
                   float* mixed, i64 head) {
  __m512 tops = splat(top);
  for (i64 j = 0; j < keys; j += 16) tops = _mm512_mask_max_ps(tops, first_lanes(keys - j), tops, _mm512_load_ps(scores + j));
  const float new_top = _mm512_reduce_max_ps(tops);
  const __m512 offset = splat(new_top), factor = splat(scale);
  __m512 sum = _mm512_setzero_ps();
  auto emit = [&](i64 j, __mmask16 first, __mmask16 second) {
    const __m512 low = _mm512_maskz_mov_ps(first, exp2((_mm512_load_ps(scores + j) - offset) * factor));
    const __m512 high = _mm512_maskz_mov_ps(second, exp2((_mm512_load_ps(scores + j + 16) - offset) * factor));
    const __m512bh rounded = _mm512_cvtne2ps_pbh(high, low);
    _mm512_store_si512(weights + j, (__m512i)rounded);
    sum += low + high;
  };
  i64 j = 0;
  for (; j + 32 <= keys; j += 32) emit(j, 0xffff, 0xffff);
  if (j < padded) emit(j, first_lanes(keys - j), first_lanes(keys - j - 16));
  if (new_top != top) {
    const __m512 decay = exp2(splat((top - new_top) * scale));
    for (i64 d = 0; d < head; d += 16) _mm512_store_ps(mixed + d, _mm512_load_ps(mixed + d) * decay);
    total *= _mm512_cvtss_f32(decay);
    top = new_top;
  }
  total += _mm512_reduce_add_ps(sum);
}

// The keys that some queries meet. If sparse, they are the `blocks` of the packed keys, and the scores of all from
// `biased` on take a bias.
template <bool IS_SPARSE>
struct Keys {
  const bf16 *keys, *values;
  i64 count, packed;
  const i64* blocks = nullptr;
  const float* bias = nullptr;
  i64 biased = 0;
  static constexpr i64 RUN = IS_SPARSE ? BLOCK : KEYS;  // keys that lie side by side

  i64 place(i64 j) const { return IS_SPARSE ? blocks[j / BLOCK] * BLOCK + j % BLOCK : j; }
  void add_bias(float* scores, i64 start, i64 end) const {
    if constexpr (IS_SPARSE)
      for (i64 j = std::max(start, biased); j < end; j++) scores[j - start] += bias[j - biased];
  }
};

template <i64 MOST, class Met>
void attend(const bf16* q, i64 stride, i64 rows, const Met& met, i64 head, float scale, bf16* out, float* log_sums) {
  alignas(64) float scores[ROWS * KEYS], mixed[MOST * MAX_HEAD];
  alignas(64) bf16 queries[MOST * MAX_HEAD], weights[ROWS * KEYS];
  float top[MOST], total[MOST] = {};
  std::fill_n(top, rows, -FLT_MAX);  // with -inf, a run of scores that are all -inf would give NaN
  std::fill_n(mixed, rows * head, 0.f);
  for (i64 r = 0; r < rows; r++) std::memcpy(queries + r * head, q + r * stride, 2 * head);
  for (i64 start = 0; start < met.count; start += KEYS) {
    const i64 count = std::min(KEYS, met.count - start), padded = ceil_div(count, 32) * 32;
    for (i64 m = 0; m < rows; m += ROWS) {
      const i64 height = std::min(ROWS, rows - m);
      for (i64 j = 0; j < count; j += COLS)
        multiply(height, count - j, queries + m * head, head, met.keys + met.place(start + j) * head, head, scores + j, KEYS, false, queries);
      for (i64 r = 0; r < height; r++) {
        met.add_bias(scores + r * KEYS, start, start + count);
        soften(scores + r * KEYS, count, padded, scale, weights + r * KEYS, top[m + r], total[m + r], mixed + (m + r) * head, head);
      }
      for (i64 d = 0; d < head; d += COLS)
        for (i64 j = 0; j < padded; j += Met::RUN)
          multiply(height, head - d, weights + j, KEYS, met.values + d * met.packed + met.place(start + j) * COLS,
                   std::min(Met::RUN, padded - j), mixed + m * head + d, head, true, queries);
    }
  }
  for (i64 r = 0; r < rows; r++)
    for (i64 d = 0; d < head; d += 16)
      store(out + r * stride + d, _mm512_load_ps(mixed + r * head + d) / splat(total[r] ? total[r] : 1));
  if (log_sums)
    for (i64 r = 0; r < rows; r++) log_sums[r] = top[r] * scale * M_LN2 + std::log(total[r]);
}

// Packs `length` keys and values, as those from `first` on of `packed` in all.
void pack(const bf16* k, const bf16* v, i64 stride, i64 length, i64 head, bf16* keys, i64 first, i64 packed) {
  bf16* values = keys + packed * head + first * COLS;
  for (i64 j = 0; j < length; j += COLS) pack_rows(k + j * stride, stride, length - j, head, keys + (first + j) * head);
  for (i64 d = 0; d < head; d += COLS) pack_columns(v + d, stride, head - d, length, ceil_div(length, COLS) * COLS, values + d * packed);
}

}  // namespace

// Callers pass 64-byte aligned scratch memory. Widths and head sizes are multiples of 32.
extern "C" {

i64 linear_scratch(i64 threads) { return threads * LINEAR_SCRATCH; }

// out = act(cat(inputs, -1) * weight^T + bias), where act is gelu(., gelu_a, gelu_b), or nothing if gelu_a is 0.
void linear(const bf16* const* inputs, const i64* widths, i64 parts, const bf16* weight, const bf16* bias, bf16* out,
            i64 M, i64 N, i64 K, float gelu_a, float gelu_b, char* scratch, i64 threads) {
  const i64 column_blocks = ceil_div(N, COLS);
  const i64 wanted = std::max(ceil_div(M, BLOCK_M), ceil_div(2 * threads, column_blocks));
  const i64 block_m = ceil_div(ceil_div(M, wanted), ROWS) * ROWS;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (i64 task = 0; task < ceil_div(M, block_m) * column_blocks; task++) {
    bf16* panel = (bf16*)(scratch + omp_get_thread_num() * LINEAR_SCRATCH);
    float* sums = (float*)(panel + COLS * BLOCK_K);
    const i64 m0 = task / column_blocks * block_m, rows = std::min(block_m, M - m0);
    const i64 n0 = task % column_blocks * COLS, cols = std::min(COLS, N - n0);
    for (i64 part = 0, done = 0; part < parts; part++)
      for (i64 k = 0, lda = widths[part]; k < lda; k += BLOCK_K) {
        const i64 depth = std::min(BLOCK_K, lda - k);
        pack_rows(weight + n0 * K + done, K, cols, depth, panel);
        const bool first = done == 0, last = (done += depth) == K;
        for (i64 m = 0; m < rows; m += ROWS) {
          const i64 height = std::min(ROWS, rows - m);
          const bf16* a = inputs[part] + (m0 + m) * lda + k;
          float* c = sums + (first && last ? 0 : m * COLS);
          multiply(height, cols, a, lda, panel, depth, c, COLS, !first, a + ROWS * lda);
          if (!last) continue;
          for (i64 r = 0; r < height; r++)
            for (i64 n = 0; n < cols; n += 16) {
              __m512 y = _mm512_load_ps(c + r * COLS + n);
              if (bias) y += load(bias + n0 + n);
              store(out + (m0 + m + r) * N + n0 + n, gelu_a ? gelu(y, gelu_a, gelu_b) : y);
            }
        }
      }
  }
}

i64 attention_scratch(i64 length, i64 head, i64 threads) {
  return threads * 2 * ceil_div(length, COLS) * COLS * (head + ceil_div(head, COLS) * COLS);
}

// All four tensors are contiguous (batch, tokens, heads, head), with head <= MAX_HEAD.
// `log_sums`, unless null, takes the scores' log-sum-exp as (batch, heads, queries).
void attention(const bf16* q, const bf16* k, const bf16* v, bf16* out, float* log_sums, i64 batch, i64 queries,
               i64 length, i64 heads, i64 head, float scale, char* scratch, i64 threads) {
  const i64 stride = heads * head, padded = ceil_div(length, COLS) * COLS;
  const i64 shares = ceil_div(4 * threads, batch * heads), share = ceil_div(ceil_div(queries, shares), QUERIES) * QUERIES;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (i64 task = 0; task < batch * heads * shares; task++) {
    const i64 b = task / shares / heads, h = task / shares % heads, begin = task % shares * share;
    if (begin >= queries) continue;
    bf16* keys = (bf16*)(scratch + omp_get_thread_num() * attention_scratch(length, head, 1));
    const i64 source = b * length * stride + h * head;
    pack(k + source, v + source, stride, length, head, keys, 0, padded);
    const Keys<false> met{keys, keys + padded * head, length, padded};
    for (i64 m = begin; m < std::min(queries, begin + share); m += QUERIES) {
      const i64 at = (b * queries + m) * stride + h * head;
      attend<QUERIES>(q + at, stride, std::min(QUERIES, queries - m), met, head, scale * M_LOG2E, out + at,
                      log_sums ? log_sums + (b * heads + h) * queries + m : nullptr);
    }
  }
}

// Each BLOCK of queries meets its `kept` blocks of keys, and the summaries with its row of `bias`. All tensors are
// contiguous, as sparse/kernels.py describes them. The scratch is that of dense attention over keys and summaries.
void block_attention(const bf16* q, const bf16* k, const bf16* v, const bool* kept, const bf16* summary_k,
                     const bf16* summary_v, const bf16* bias, bf16* out, i64 heads, i64 queries, i64 length,
                     i64 summaries, i64 head, float scale, char* scratch, i64 threads) {
  const i64 rows = queries / BLOCK, columns = length / BLOCK, packed = ceil_div(length + summaries, COLS) * COLS;
#pragma omp parallel num_threads(threads)
  {
    bf16* keys = (bf16*)(scratch + omp_get_thread_num() * attention_scratch(length + summaries, head, 1));
    std::vector<i64> blocks(ceil_div(packed, BLOCK));
    std::vector<float> wide(summaries);
    i64 held = -1;
#pragma omp for schedule(dynamic)
    for (i64 row = 0; row < heads * rows; row++) {
      if (const i64 h = row / rows; h != held) {
        pack(k + h * length * head, v + h * length * head, head, length, head, keys, 0, packed);
        pack(summary_k + h * summaries * head, summary_v + h * summaries * head, head, summaries, head, keys, length, packed);
        held = h;
      }
      i64 count = 0;
      for (i64 j = 0; j < (i64)blocks.size(); j++)
        if (j >= columns || kept[row * columns + j]) blocks[count++] = j;
      const i64 exact = (count - (blocks.size() - columns)) * BLOCK;
      std::transform(bias + row * summaries, bias + (row + 1) * summaries, wide.begin(), widened);
      const Keys<true> met{keys, keys + packed * head, exact + summaries, packed, blocks.data(), wide.data(), exact};
      attend<BLOCK>(q + row * BLOCK * head, head, BLOCK, met, head, scale * M_LOG2E, out + row * BLOCK * head, nullptr);
    }
  }
}

// RMSNorm of each head of x (batch, tokens, heads, head), then interleaved RoPE if there are (total, head) tables,
// written to tokens [offset, offset + tokens) of out (batch, total, heads, head).
void norm_rope(const bf16* x, const bf16* weight, float eps, const float* cos, const float* sin, bf16* out, i64 batch,
               i64 tokens, i64 offset, i64 total, i64 heads, i64 head, i64 threads) {
#pragma omp parallel for num_threads(threads)
  for (i64 row = 0; row < batch * tokens; row++) {
    const i64 position = offset + row % tokens;
    const bf16* from = x + row * heads * head;
    bf16* to = out + (row / tokens * total + position) * heads * head;
    for (i64 h = 0; h < heads; h++, from += head, to += head) {
      __m512 squares = _mm512_setzero_ps();
      for (i64 d = 0; d < head; d += 16) squares = _mm512_fmadd_ps(load(from + d), load(from + d), squares);
      const __m512 inverse = splat(1.f / std::sqrt(_mm512_reduce_add_ps(squares) / head + eps));
      for (i64 d = 0; d < head; d += 16) {
        __m512 y = load(from + d) * inverse * load(weight + d);
        if (cos) {
          const __m512 swapped = _mm512_permute_ps(y, 0xb1) * _mm512_loadu_ps(sin + position * head + d);
          y = _mm512_fmaddsub_ps(y, _mm512_loadu_ps(cos + position * head + d), swapped);
        }
        store(to + d, y);
      }
    }
  }
}
}
