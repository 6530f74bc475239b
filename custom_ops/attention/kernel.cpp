// softmax(scale * query @ key^T, biased and masked) @ value. The attributes are described in settings.py.
#include <array>
#include <cstring>

#include "attention/tasks.h"

namespace opfuse::attention {
namespace {

// Batch, heads, rows and columns.
using Sizes = std::array<int64_t, 4>;

// Where a tensor has each of those axes.
struct Layout {
  Sizes axes = {0, 1, 2, 3};

  static Layout named(const Attributes& attributes, const char* name) {
    const std::string text = attributes.text(name, "BNSD"), standard = "BNSD";
    require(text.size() == 4 && text[3] == 'D' && std::is_permutation(text.begin(), text.end(), standard.begin()), name,
            " must be an order of B, N and S, followed by D, not ", text);
    Layout layout;
    for (int i = 0; i < 4; ++i) layout.axes[i] = text.find(standard[i]);
    return layout;
  }
};

struct Strided {
  Sizes sizes;
  simd::Matrices matrices;
};

// Missing axes come first, with a size of 1.
Strided strided(Tensor tensor, const Layout& layout) {
  tensor.shape.insert(tensor.shape.begin(), 4 - tensor.rank(), 1);
  Sizes sizes, strides;
  for (int i = 0; i < 4; ++i) {
    sizes[i] = tensor.shape[layout.axes[i]];
    strides[i] = sizes[i] == 1 || tensor.size() == 0 ? 0 : tensor.size(layout.axes[i] + 1, 4) * byte_size(tensor.dtype);
  }
  return {sizes, {static_cast<char*>(tensor.data), tensor.dtype, strides[0], strides[1], strides[2], strides[3]}};
}

void broadcast(int64_t& size, int64_t other, const char* operand, const char* axis) {
  require(size == other || size == 1 || other == 1, operand, " has ", other, " ", axis, ", where the scores have ", size);
  if (size == 1) size = other;
}

class Attention {
 public:
  explicit Attention(const Attributes& attributes)
      : query_(Layout::named(attributes, "query_layout")),
        key_(Layout::named(attributes, "key_layout")),
        value_(Layout::named(attributes, "value_layout")),
        output_(Layout::named(attributes, "output_layout")),
        corner_(attributes.text("causal", "none")) {
    settings_.scale = attributes.real("scale", 1);
    settings_.softcap = attributes.real("softcap", 0);
    settings_.mask_value = attributes.real("mask_value", -INFINITY);
    settings_.nan_to_zero = attributes.integer("nan_to_zero", 0) != 0;
    settings_.heads_per_key = attributes.integer("heads_per_key", 1);
    settings_.causal = corner_ != "none";
    require(!settings_.causal || corner_ == "top_left" || corner_ == "bottom_right",
            "causal must be none, top_left or bottom_right, not ", corner_);
    require(settings_.softcap >= 0 && settings_.softcap < INFINITY, "softcap must be finite and not negative");
    require(settings_.heads_per_key >= 1, "heads_per_key must be 1 or more, not ", settings_.heads_per_key);
  }

  void operator()(const Context& context) const {
    simd::AttentionJob job = read_inputs(context);
    const Sizes sizes = {job.batch, job.heads, job.queries, job.value_size};
    Shape shape(4);
    for (int i = 0; i < 4; ++i) shape[output_.axes[i]] = sizes[i];
    const Tensor y = context.output(0, shape);
    require(y.present, "the output y is required");
    if (y.size() == 0) return;
    if (job.keys == 0) {
      std::memset(y.data, 0, y.size() * byte_size(y.dtype));
      return;
    }
    job.output = strided(y, output_).matrices;
    Tasks(job, context).run();
  }

 private:
  int64_t shared_heads(const Strided& operand) const {
    int64_t heads = 0;
    require(!__builtin_mul_overflow(operand.sizes[1], settings_.heads_per_key, &heads), "heads_per_key is too large");
    return heads;
  }

  simd::AttentionJob read_inputs(const Context& context) const {
    const Tensor query = context.input(0), key = context.input(1), value = context.input(2);
    require(query.present && key.present && value.present, "query, key and value are required");
    require(query.rank() == 4 && key.rank() == 4 && value.rank() == 4, "query, key and value must have rank 4, not the shapes ",
            query.shape, ", ", key.shape, " and ", value.shape);
    const Strided q = strided(query, query_), k = strided(key, key_), v = strided(value, value_);
    require(q.sizes[3] == k.sizes[3], "query has head size ", q.sizes[3], ", but key has ", k.sizes[3]);

    simd::AttentionJob job = settings_;
    job.query = q.matrices, job.key = k.matrices, job.value = v.matrices;
    job.batch = q.sizes[0], job.heads = q.sizes[1], job.queries = q.sizes[2], job.keys = k.sizes[2];
    job.head_size = q.sizes[3], job.value_size = v.sizes[3];
    broadcast(job.batch, k.sizes[0], "key", "batch entries");
    broadcast(job.heads, shared_heads(k), "key", "heads");
    const char* names[] = {"bias", "mask", "second_bias"};
    for (int name = 0; name < simd::kTermCount; ++name) {
      const Tensor given = context.input(3 + name);
      if (!given.present) continue;
      require(given.rank() <= 4, names[name], " must have rank 4 at most, not ", given.rank());
      require(given.dtype == (name == simd::kMask ? DType::kBool : query.dtype), names[name], " has the wrong dtype");
      const Strided term = strided(given, {});
      broadcast(job.batch, term.sizes[0], names[name], "batch entries");
      broadcast(job.heads, term.sizes[1], names[name], "heads");
      broadcast(job.queries, term.sizes[2], names[name], "queries");
      broadcast(job.keys, term.sizes[3], names[name], "keys");
      job.terms[name].values = term.matrices;
    }
    require(job.keys == v.sizes[2], "there are ", job.keys, " keys, but ", v.sizes[2], " values");
    broadcast(job.batch, v.sizes[0], "value", "batch entries");
    broadcast(job.heads, shared_heads(v), "value", "heads");
    job.causal_offset = corner_ == "bottom_right" ? job.keys - job.queries : 0;
    return job;
  }

  Layout query_, key_, value_, output_;
  std::string corner_;
  simd::AttentionJob settings_{};
};

const bool defined = [] {
  for (DType t : kFloatTypes) {
    define({"Attention",
            {{t}, {t}, {t}, {t, true}, {DType::kBool, true}, {t, true}},
            {{t}},
            [](const Attributes& attributes) -> Kernel { return Attention(attributes); }});
  }
  return true;
}();

}  // namespace
}  // namespace opfuse::attention
