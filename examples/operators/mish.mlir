// Mish, x * tanh(log(1 + exp(x))), as the definition of an operator.
// It is elementwise, so it serves tensors of any rank.

func.func @mish(%x: tensor<?xf32>) -> tensor<?xf32> {
  %exp = kiln.exp %x : tensor<?xf32>
  %softplus = kiln.math log1p %exp : tensor<?xf32>
  %gate = kiln.tanh %softplus : tensor<?xf32>
  %y = kiln.mul %x, %gate : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}
