// RUN: kiln compile %s -o %t.kiln
// RUN: kiln-generate %t.kiln "0 2" "4" "0 0 0 0 0 0 0 0 0" | FileCheck %s --match-full-lines
// RUN: not kiln-generate %t.kiln "1" "" 2>&1 | FileCheck %s --check-prefix=EMPTY
// RUN: not kiln-generate %t.kiln "1 7" 2>&1 | FileCheck %s --check-prefix=RANGE
// RUN: not kiln-generate %t.kiln "0 0 0 0 0 0 0 0 0 0 0" 2>&1 | FileCheck %s --check-prefix=LONG
// RUN: kiln compile %S/c-api.mlir -o %t.other.kiln
// RUN: not kiln-generate %t.other.kiln "1" 2>&1 | FileCheck %s --check-prefix=OTHER

// The first two end with the model's own token, and the third when the context is full.
// CHECK:      sequence 1: 3
// CHECK-NEXT: sequence 2: 5 (last)
// CHECK-NEXT: sequence 3: 1
// CHECK-NEXT: sequence 1: 4
// CHECK-NEXT: sequence 3: 2 (last)
// CHECK-NEXT: sequence 1: 5 (last)
// CHECK-NOT:  {{.}}

// EMPTY: the prompt is empty; it needs at least 1 token
// RANGE: token 7 is out of range: the vocabulary has 7 tokens
// LONG:  the prompt has 11 tokens, but the context length is 10
// OTHER: this is not a language model

// A model that counts.
module attributes {kiln.properties = {llm.context_length = "10", llm.block_tokens = "16", llm.end_tokens = "5"}} {
  func.func @main(%tokens: tensor<?xi32> {kiln.name = "tokens"}, %positions: tensor<?xi32> {kiln.name = "positions"},
                  %sequences: tensor<?xi32> {kiln.name = "sequences"}, %table: tensor<?x?xi32> {kiln.name = "table"},
                  %sampled: tensor<?xi32> {kiln.name = "sampled"}) -> tensor<?x7xf32> {
    %next = kiln.constant dense<[[0., 1., 0., 0., 0., 0., 0.], [0., 0., 1., 0., 0., 0., 0.], [0., 0., 0., 1., 0., 0., 0.],
                                 [0., 0., 0., 0., 1., 0., 0.], [0., 0., 0., 0., 0., 1., 0.], [0., 0., 0., 0., 0., 0., 1.],
                                 [1., 0., 0., 0., 0., 0., 0.]]> : tensor<7x7xf32>
    %last = kiln.gather %tokens, %sampled axis 0 : (tensor<?xi32>, tensor<?xi32>) -> tensor<?xi32>
    %logits = kiln.gather %next, %last axis 0 : (tensor<7x7xf32>, tensor<?xi32>) -> tensor<?x7xf32>
    return %logits : tensor<?x7xf32>
  }
}
