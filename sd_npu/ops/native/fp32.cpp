// A transformer's kernels for x86 CPUs with AVX2 or AVX-512.
// Weights are read where they lie: a cache-sized tile at a time is widened and repacked, never the whole matrix.
#include <cfloat>
#include <vector>

#include "fp32.h"

namespace {

// Linear layers: a BLOCK_N x BLOCK_K tile of the weight stays in L2 while up to BLOCK_M rows pass by.
constexpr i64 BLOCK_M = 1536, BLOCK_N = COLS == 16 ? 256 : 384, BLOCK_K = 256;
constexpr i64 LINEAR_SCRATCH = (BLOCK_K + BLOCK_M) * BLOCK_N * sizeof(float);

// Attention: QUERIES rows meet KEYS keys at a time, with a running maximum and sum.
constexpr i64 QUERIES = 96, KEYS = 256, MAX_HEAD = 256, QUERY_STRIDE = MAX_HEAD + 16, BLOCK = 128;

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

// The keys that some queries meet. If sparse, they are the `blocks` of the packed keys, and the scores of all from
// `biased` on take a bias.
template <bool IS_SPARSE>
struct Keys {
  const float *keys, *values;
  i64 count;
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

// The packed values hold, for each run of KEYS keys, its panels.
template <i64 MOST, class Met>
void attend(const T* q, i64 stride, i64 rows, const Met& met, i64 head, float scale, T* out, float* log_sums) {
  alignas(64) float queries[MOST * QUERY_STRIDE], mixed[MOST * MAX_HEAD], scores[ROWS * KEYS];
  float top[MOST], total[MOST] = {};
  std::fill_n(top, MOST, -FLT_MAX);  // with -inf, a run of scores that are all -inf would give NaN
  std::fill_n(mixed, MOST * head, 0.f);
  copy_rows<QUERY_STRIDE>(q, stride, rows, head, queries);
  for (i64 start = 0; start < met.count; start += KEYS) {
    const i64 count = std::min(KEYS, met.count - start), padded = ceil_div(count, COLS) * COLS;
    for (i64 m = 0; m < rows; m += ROWS) {
      for (i64 j = 0; j < count; j += COLS)
        tile<QUERY_STRIDE>(queries + m * QUERY_STRIDE, met.keys + met.place(start + j) * head, head, scores + j, KEYS, false, (char*)scores);
      for (i64 r = m; r < m + ROWS; r++) {
        met.add_bias(scores + (r - m) * KEYS, start, start + count);
        soften(scores + (r - m) * KEYS, count, padded, scale, top[r], total[r], mixed + r * head, head);
      }
      for (i64 j = 0; j < padded; j += Met::RUN) {
        const i64 place = met.place(start + j);
        const float* values = met.values + place / KEYS * KEYS * head + place % KEYS * COLS;
        for (i64 d = 0; d < head; d += COLS)
          tile<KEYS>(scores + j, values + d * KEYS, std::min(Met::RUN, padded - j), mixed + m * head + d, head, true, (char*)scores);
      }
    }
  }
  for (i64 r = 0; r < rows; r++)
    for (i64 d = 0; d < head; d += 8) store(out + r * stride + d, load(mixed + r * head + d) / splat(total[r] ? total[r] : 1));
  if (log_sums)
    for (i64 r = 0; r < rows; r++) log_sums[r] = top[r] * scale * M_LN2 + std::log(total[r]);
}

// Packs `length` keys and values, as those from `first` on.
void pack(const T* k, const T* v, i64 stride, i64 length, i64 head, float* keys, float* values, i64 first) {
  for (i64 j = 0; j < length; j += COLS) pack_rows(k + j * stride, stride, length - j, head, keys + (first + j) * head);
  for (i64 j = 0; j < ceil_div(length, COLS) * COLS; j++)
    for (i64 d = 0, place = first + j; d < head; d += 8) {
      float* panel = values + (place / KEYS * head + d / COLS * COLS) * KEYS;
      store(panel + place % KEYS * COLS + d % COLS, j < length ? load(v + j * stride + d) : splat(0));
    }
}

inline float widened(T x) {
  const T lanes[8] = {x};
  return load(lanes)[0];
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

void attention(const T* q, const T* k, const T* v, T* out, float* log_sums, i64 batch, i64 queries, i64 length,
               i64 heads, i64 head, float scale, char* scratch, i64 threads) {
  const i64 stride = heads * head;
  const i64 shares = ceil_div(4 * threads, batch * heads), share = ceil_div(ceil_div(queries, shares), QUERIES) * QUERIES;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (i64 task = 0; task < batch * heads * shares; task++) {
    const i64 b = task / shares / heads, h = task / shares % heads, begin = task % shares * share;
    if (begin >= queries) continue;
    float* keys = (float*)(scratch + omp_get_thread_num() * attention_scratch(length, head, 1));
    float* values = keys + ceil_div(length, KEYS) * KEYS * head;
    const i64 source = b * length * stride + h * head;
    pack(k + source, v + source, stride, length, head, keys, values, 0);
    for (i64 m = begin; m < std::min(queries, begin + share); m += QUERIES) {
      const i64 at = (b * queries + m) * stride + h * head;
      attend<QUERIES>(q + at, stride, std::min(QUERIES, queries - m), Keys<false>{keys, values, length}, head, scale * M_LOG2E, out + at,
                      log_sums ? log_sums + (b * heads + h) * queries + m : nullptr);
    }
  }
}

void block_attention(const T* q, const T* k, const T* v, const bool* kept, const T* summary_k, const T* summary_v,
                     const T* bias, T* out, i64 heads, i64 queries, i64 length, i64 summaries, i64 head, float scale,
                     char* scratch, i64 threads) {
  const i64 rows = queries / BLOCK, columns = length / BLOCK;
#pragma omp parallel num_threads(threads)
  {
    float* keys = (float*)(scratch + omp_get_thread_num() * attention_scratch(length + summaries, head, 1));
    float* values = keys + ceil_div(length + summaries, KEYS) * KEYS * head;
    std::vector<i64> blocks(ceil_div(length + summaries, BLOCK));
    std::vector<float> wide(summaries);
    i64 held = -1;
#pragma omp for schedule(dynamic)
    for (i64 row = 0; row < heads * rows; row++) {
      if (const i64 h = row / rows; h != held) {
        pack(k + h * length * head, v + h * length * head, head, length, head, keys, values, 0);
        pack(summary_k + h * summaries * head, summary_v + h * summaries * head, head, summaries, head, keys, values, length);
        held = h;
      }
      i64 count = 0;
      for (i64 j = 0; j < (i64)blocks.size(); j++)
        if (j >= columns || kept[row * columns + j]) blocks[count++] = j;
      const i64 exact = (count - (blocks.size() - columns)) * BLOCK;
      std::transform(bias + row * summaries, bias + (row + 1) * summaries, wide.begin(), widened);
      const Keys<true> met{keys, values, exact + summaries, blocks.data(), wide.data(), exact};
      attend<ceil_div(BLOCK, ROWS) * ROWS>(q + row * BLOCK * head, head, BLOCK, met, head, scale * M_LOG2E, out + row * BLOCK * head, nullptr);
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
