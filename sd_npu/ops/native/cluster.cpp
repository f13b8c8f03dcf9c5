// Orders tokens so that similar ones are neighbours, as SparseKernels.cluster describes.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

using i64 = int64_t;

namespace {

constexpr i64 WIDTH = 32, SAMPLED = 64, ROUNDS = 4;
using Token = std::pair<float, int32_t>;  // its place along the direction, and its number

inline float dot(const float* a, const float* b) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (i64 i = 0; i < WIDTH; i++) sum += a[i] * b[i];
  return sum;
}

void widest_direction(const float* features, const Token* run, i64 length, float* direction) {
  float sample[SAMPLED][WIDTH], mean[WIDTH] = {};
  const i64 count = std::min(SAMPLED, length);
  for (i64 s = 0; s < count; s++) {
    const float* row = features + run[s * length / count].second * WIDTH;
    for (i64 i = 0; i < WIDTH; i++) mean[i] += sample[s][i] = row[i];
  }
  for (i64 s = 0; s < count; s++)
    for (i64 i = 0; i < WIDTH; i++) sample[s][i] -= mean[i] * (1.f / count);
  std::fill_n(direction, WIDTH, 1.f);
  for (i64 round = 0; round < ROUNDS; round++) {
    float next[WIDTH] = {}, places[SAMPLED];
    for (i64 s = 0; s < count; s++) places[s] = dot(sample[s], direction);
    for (i64 s = 0; s < count; s++)
      for (i64 i = 0; i < WIDTH; i++) next[i] += places[s] * sample[s][i];
    const float inverse = 1 / (std::sqrt(dot(next, next)) + 1e-30f);
    for (i64 i = 0; i < WIDTH; i++) direction[i] = next[i] * inverse;
  }
}

void halve(const float* features, Token* run, i64 length, i64 group) {
  if (length <= group) return;
  float direction[WIDTH];
  widest_direction(features, run, length, direction);
  for (Token* token = run; token < run + length; token++) {
    const float place = dot(features + token->second * WIDTH, direction);
    token->first = std::isnan(place) ? 0 : place;  // or the order would be undefined
  }
  i64 half = group;
  while (2 * half < length) half *= 2;
  std::nth_element(run, run + half, run + length, [](Token a, Token b) { return a.first < b.first; });
  halve(features, run, half, group);
  halve(features, run + half, length - half, group);
}

}  // namespace

// `features` is (heads, tokens, WIDTH), and `order` (heads, tokens).
extern "C" void cluster(const float* features, i64* order, i64 heads, i64 tokens, i64 group, i64 threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (i64 h = 0; h < heads; h++) {
    std::vector<Token> run(tokens);
    for (i64 t = 0; t < tokens; t++) run[t].second = t;
    halve(features + h * tokens * WIDTH, run.data(), tokens, group);
    for (i64 t = 0; t < tokens; t++) order[h * tokens + t] = run[t].second;
  }
}
