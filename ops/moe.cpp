// The parts of a mixture of experts: matmuls with each row's own expert, and the weighted sum of a token's
// rows.
#include "linear.h"
#include "simd.h"

namespace ascend {

// out[token, choice] = x[token, choice] @ weights[experts[token, choice]].T, with that expert's bias and
// scales
ASCEND_KERNEL(expert_linear) {
  const Tensor &out = arguments.tensor("out"), &x = arguments.tensor("x"),
               &weights = arguments.tensor("weights");
  const Tensor &topk_ids = arguments.tensor("topk_ids"), &biases = arguments.optional_tensor("biases");
  const Tensor &x_scales = arguments.optional_tensor("x_scales"),
               &scales = arguments.optional_tensor("weight_scales");
  require(topk_ids.holds_integers(2) && weights.rank() == 3, "moe: wrong experts or weights");
  const int64_t tokens = topk_ids.sizes[0], top_k = topk_ids.sizes[1];
  require(x.sizes == std::vector{tokens, top_k, weights.sizes[2]}, "moe: the weights do not fit the input");
  for (const Tensor* each : {&biases, &scales}) {
    require(!*each || each->sizes == std::vector{weights.sizes[0], weights.sizes[1]},
            "moe: wrong biases or scales");
  }
  const auto through = [=](int64_t expert) {
    return Linear{
        out, x, weights.select(0, expert), biases.select(0, expert), x_scales, scales.select(0, expert)};
  };
  through(0).check();
  // Expert -1 then gives zeros.
  const bool optional = arguments.scalar_or("allows_no_expert", false);

  return [=](Team& team) {
    std::vector<std::vector<int64_t>> rows_of(weights.sizes[0]);
    for (int64_t row = 0; row < tokens * top_k; ++row) {
      const int64_t expert = topk_ids.integer(row / top_k, row % top_k);
      require_index(expert, optional ? -1 : 0, weights.sizes[0], "expert");
      if (expert >= 0)
        rows_of[expert].push_back(row);
      else if (team.rank == 0)
        std::memset(out.row(row), 0, out.width() * size_of(out.dtype));
    }
    for (int64_t expert = 0; expert < weights.sizes[0]; ++expert) {
      const auto& rows = rows_of[expert];
      if (!rows.empty()) multiply(through(expert), rows.size(), rows.data(), team);
    }
  };
}

// out[token] = the sum of topk_weights[token, choice] * x[token, choice]
ASCEND_KERNEL(weighted_sum) {
  const Tensor &out = arguments.tensor("out"), &x = arguments.tensor("x"),
               &topk_weights = arguments.tensor("topk_weights");
  require_float_rows(out, x, topk_weights);
  require(x.rank() == 3 && topk_weights.sizes == std::vector{x.sizes[0], x.sizes[1]} &&
              out.sizes == std::vector{x.sizes[0], x.sizes[2]},
          "moe: the routing weights do not fit the input");

  return [=](Team& team) {
    static thread_local Scratch scratch;
    const int64_t width = x.width(), padded = round_up(width, kLanes), top_k = topk_weights.width();
    float* totals = scratch.get<float>(2 * padded + round_up(top_k, kLanes));
    float *values = totals + padded, *factors = values + padded;
    const Range tokens = team.share(out.rows(), row_grain(width));
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      widen(topk_weights.dtype, topk_weights.at(token), top_k, factors);
      std::fill_n(totals, padded, 0.f);
      for (int64_t choice = 0; choice < top_k; ++choice) {
        widen(x.dtype, x.at(token, choice), width, values);
        for (int64_t i = 0; i < width; i += kLanes)
          store(totals + i, load(totals + i) + load(values + i) * factors[choice]);
      }
      narrow(totals, width, out.dtype, out.at(token));
    }
  };
}

}  // namespace ascend
