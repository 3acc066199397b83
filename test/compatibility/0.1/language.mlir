// The source of language.kiln: a language model that counts upwards from any of
// its six tokens. The next token has the logit 1 and the others 0, and 5 ends it.

module attributes {kiln.properties = {llm.context_length = "64", llm.block_tokens = "16",
                                      llm.end_tokens = "5"}} {
  func.func @main(%tokens: tensor<?xi32> {kiln.name = "tokens"},
                  %positions: tensor<?xi32> {kiln.name = "positions"},
                  %sequences: tensor<?xi32> {kiln.name = "sequences"},
                  %table: tensor<?x?xi32> {kiln.name = "table"},
                  %sampled: tensor<?xi32> {kiln.name = "sampled"},
                  %old: tensor<?x1x16x16xf32> {kiln.name = "cache", kiln.state})
      -> (tensor<?x6xf32> {kiln.name = "logits"}, tensor<?x1x16x16xf32> {kiln.name = "cache", kiln.state}) {
    %next = kiln.constant dense<[[0., 1., 0., 0., 0., 0., 0., 0.], [0., 0., 1., 0., 0., 0., 0., 0.],
                                 [0., 0., 0., 1., 0., 0., 0., 0.], [0., 0., 0., 0., 1., 0., 0., 0.],
                                 [0., 0., 0., 0., 0., 1., 0., 0.], [1., 0., 0., 0., 0., 0., 0., 0.]]> : tensor<6x8xf32>
    %c0 = arith.constant 0 : index
    %n = tensor.dim %tokens, %c0 : tensor<?xi32>
    %rows = kiln.gather %next, %tokens axis 0 : (tensor<6x8xf32>, tensor<?xi32>) -> tensor<?x8xf32>
    %x = kiln.reshape %rows to [%n, 1, 8] : tensor<?x8xf32> -> tensor<?x1x8xf32>

    // Each token attends to itself alone, so its row comes back out of the cache.
    %new = kiln.cache_write %old, %x, %x at %table, %sequences, %positions
        : (tensor<?x1x16x16xf32>, tensor<?x1x8xf32>, tensor<?x1x8xf32>,
           tensor<?x?xi32>, tensor<?xi32>, tensor<?xi32>) -> tensor<?x1x16x16xf32>
    %y = kiln.paged_attention %x, %new at %table, %sequences, %positions scale 1.0 window 1
        : (tensor<?x1x8xf32>, tensor<?x1x16x16xf32>, tensor<?x?xi32>, tensor<?xi32>, tensor<?xi32>)
        -> tensor<?x1x8xf32>

    %six = kiln.slice %y offsets [0, 0, 0] sizes [%n, 1, 6] strides [1, 1, 1] : tensor<?x1x8xf32> -> tensor<?x1x6xf32>
    %all = kiln.reshape %six to [%n, 6] : tensor<?x1x6xf32> -> tensor<?x6xf32>
    %logits = kiln.gather %all, %sampled axis 0 : (tensor<?x6xf32>, tensor<?xi32>) -> tensor<?x6xf32>
    return %logits, %new : tensor<?x6xf32>, tensor<?x1x16x16xf32>
  }
}
