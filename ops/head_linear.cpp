// out[..., head, :] = x[..., head, :] @ weights[head], with either dimension of the matrices contiguous.
#include "linear.h"

namespace ascend {

ASCEND_KERNEL(head_linear) {
  const Tensor &out = arguments.tensor("out"), &x = arguments.tensor("x");
  Tensor weights = arguments.tensor("weights");
  require_float_rows(out, x);
  const int dim = x.rank() - 2;
  require(dim >= 0 && weights.rank() == 3 && weights.dtype == x.dtype && out.rank() == x.rank() &&
              out.rows() == x.rows() && out.sizes[dim] == x.sizes[dim] &&
              weights.sizes == std::vector{x.sizes[dim], x.width(), out.width()},
          "head_linear: the weights do not fit the input");
  std::swap(weights.sizes[1], weights.sizes[2]), std::swap(weights.strides[1], weights.strides[2]);
  std::vector<Linear> heads;
  for (int64_t head = 0; head < x.sizes[dim]; ++head) {
    heads.push_back({out.select(dim, head), x.select(dim, head), weights.select(0, head)});
    heads.back().check();
  }

  return [heads](Team& team) {
    Team alone = team.alone();
    const Range share = team.share(heads.size());
    for (int64_t index = share.begin; index < share.end; ++index)
      multiply(heads[index], heads[index].x.rows(), nullptr, alone);
  };
}

}  // namespace ascend
