#include "cpu/knn_coder.h"

#include <cmath>

namespace trajkern::cpu {
namespace {

// The reflection's sums are cut this short, since their worst rounding widens every interval.
constexpr int kChain = 128;

}  // namespace

Coder::Coder(const Target& target, int width, int head, Values centre, const float* mirror)
    : target_(target),
      width_(width),
      head_(head),
      centre_(centre),
      onto_mirror_(target, head, width, Form::kDense, [=](int64_t j, int64_t i) { return mirror[i * head + j]; }),
      from_mirror_(target, mirror, head ? width : 0, head, Form::kDense) {}

float Coder::relative_slack() const {
  const float roundings = 2 * kChain + ceil_div(width_, kChain) + ceil_div(head_, kChain) + 8;
  const float reflection_error = 2 * std::sqrt(static_cast<float>(head_)) * roundings * 0x1p-24f;
  return kRelativeSlack + 2.01f * reflection_error;
}

void Coder::reflect(int threads, int count, const Rows<float>& vectors) const {
  TRAJKERN_THREAD_LOCAL(Buffer<float>, buffer);
  const Rows<float> along(buffer, count, head_);
  onto_mirror_.multiply(
      threads, count, [&](int row) { return vectors[row]; },
      [&](int row, int64_t panel, const float* values) { std::copy_n(values, kPanel, along[row] + panel * kPanel); },
      kChain);
  from_mirror_.multiply(
      threads, count, [&](int row) { return along[row]; },
      [&](int row, int64_t panel, const float* values) {
        target_.add_scaled(values, -2, kPanel, vectors[row] + panel * kPanel);
      },
      kChain);
}

void Coder::encode(int threads, int count, const std::function<Values(int)>& source, int levels, Word* const* codes,
                   const std::function<void(int, const CodedQuery&, const float*)>& take) const {
  TRAJKERN_THREAD_LOCAL(Buffer<float>, buffer);
  const Rows<float> vectors(buffer, count, width_);
  float norms2[kBlockRows];
  for (int row = 0; row < count; ++row) {
    target_.subtract(source(row), centre_, width_, vectors[row]);
    std::fill(vectors[row] + width_, vectors[row] + vectors.pitch, 0.f);
    norms2[row] = target_.sum_squares(vectors[row], nullptr, width_);
    if (!is_codable(norms2[row])) std::fill_n(vectors[row], width_, 0.f);
  }
  if (head_) reflect(threads, count, vectors);

  for (int row = 0; row < count; ++row) {
    const auto encode_part = [&](int first, int size) {
      int32_t sum = 0;
      Word* words = codes[row] + first / 4;
      const auto stats = target_.encode(vectors[row] + first, size, levels, reinterpret_cast<int8_t*>(words), &sum);
      return CodedQuery::Part{stats, words, static_cast<uint32_t>(sum) * kCodeBias};
    };
    CodedQuery coded{norms2[row], kInfinity, encode_part(0, head_), encode_part(head_, tail())};
    if (!is_codable(norms2[row])) coded.norm2 = 0, coded.tail.stats = code_stats(norms2[row], 0, 0);
    take(row, coded, vectors[row]);
  }
}

}  // namespace trajkern::cpu
