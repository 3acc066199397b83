// RUN: kiln compile %s -o %t.kiln
// RUN: kiln-cancel-test %t.kiln

// Adds 1 to a state, `turns` times.
func.func @count(%turns: tensor<i64>, %old: tensor<i64> {kiln.name = "total", kiln.state})
    -> (tensor<i64>, tensor<i64> {kiln.name = "total", kiln.state}) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = kiln.constant dense<1> : tensor<i64>
  %read = tensor.extract %turns[] : tensor<i64>
  %end = arith.index_cast %read : i64 to index
  %last, %new = scf.while (%i = %c0, %sum = %old) : (index, tensor<i64>) -> (index, tensor<i64>) {
    %more = arith.cmpi slt, %i, %end : index
    scf.condition(%more) %i, %sum : index, tensor<i64>
  } do {
  ^bb0(%i: index, %sum: tensor<i64>):
    %next = arith.addi %i, %c1 : index
    %greater = kiln.add %sum, %one : (tensor<i64>, tensor<i64>) -> tensor<i64>
    scf.yield %next, %greater : index, tensor<i64>
  }
  return %new, %new : tensor<i64>, tensor<i64>
}

func.func @negate(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = kiln.neg %x : tensor<?xf32>
  return %y : tensor<?xf32>
}
