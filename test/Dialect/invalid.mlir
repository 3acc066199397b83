// RUN: kiln-opt %s --split-input-file --verify-diagnostics=only-expected

func.func @element_types(%a: tensor<2xf32>, %b: tensor<2xf16>) {
  // expected-error @+1 {{operands have element types f32 and f16; cast one}}
  %0 = kiln.add %a, %b : (tensor<2xf32>, tensor<2xf16>) -> tensor<2xf32>
  return
}

// -----

func.func @broadcasting(%a: tensor<2xf32>, %b: tensor<3xf32>) {
  // expected-error @+1 {{operands do not broadcast: sizes 2 and 3 meet}}
  %0 = kiln.mul %a, %b : (tensor<2xf32>, tensor<3xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @result_type(%a: tensor<2xf32>) {
  // expected-error @+1 {{result must be}}
  %0 = kiln.add %a, %a : (tensor<2xf32>, tensor<2xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @float_only(%a: tensor<2xi32>) {
  // expected-error @+1 {{must be ranked tensor of floating-point values}}
  %0 = kiln.exp %a : tensor<2xi32>
  return
}

// -----

func.func @cast_target(%a: tensor<2xf32>) {
  // expected-error @+1 {{cannot cast to index}}
  %0 = kiln.cast %a to index : (tensor<2xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @matmul_rank(%a: tensor<2xf32>) {
  // expected-error @+1 {{operands need rank 2 or more, but are [2] and [2]}}
  %0 = kiln.matmul %a, %a : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @matmul_depth(%a: tensor<2x3xf32>) {
  // expected-error @+1 {{the left operand has 3 columns but the right one has 2 rows}}
  %0 = kiln.matmul %a, %a : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @image_rank(%a: tensor<2x3xf32>) {
  // expected-error @+1 {{input needs batch, channel and spatial dimensions}}
  %0 = kiln.pool max %a window [1] strides [1] dilations [1] pads [0, 0] : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @list_length(%a: tensor<1x2x3xf32>) {
  // expected-error @+1 {{the window must have 1 entries, not 2}}
  %0 = kiln.pool max %a window [1, 1] strides [1] dilations [1] pads [0, 0] : (tensor<1x2x3xf32>) -> tensor<1x2x3xf32>
  return
}

// -----

func.func @geometry(%a: tensor<1x2x3xf32>) {
  // expected-error @+1 {{strides and dilations must be positive}}
  %0 = kiln.pool max %a window [1] strides [0] dilations [1] pads [0, 0] : (tensor<1x2x3xf32>) -> tensor<1x2x3xf32>
  return
}

// -----

func.func @empty_window(%a: tensor<1x2x3xf32>) {
  // expected-error @+1 {{the window is empty}}
  %0 = kiln.pool max %a window [0] strides [1] dilations [1] pads [0, 0] : (tensor<1x2x3xf32>) -> tensor<1x2x3xf32>
  return
}

// -----

func.func @wide_window(%a: tensor<1x2x3xf32>) {
  // expected-error @+1 {{the window spans 4 but the padded input only 3}}
  %0 = kiln.pool max %a window [4] strides [1] dilations [1] pads [0, 0] : (tensor<1x2x3xf32>) -> tensor<1x2x3xf32>
  return
}

// -----

func.func @integer_mean(%a: tensor<2xi32>) {
  // expected-error @+1 {{mean needs floats}}
  %0 = kiln.reduce mean %a axes [0] : (tensor<2xi32>) -> tensor<1xi32>
  return
}

// -----

func.func @no_groups(%a: tensor<1x2x3xf32>, %b: tensor<2x2x1xf32>) {
  // expected-error @+1 {{groups must be positive}}
  %0 = kiln.conv %a, %b strides [1] dilations [1] pads [0, 0] groups 0 : (tensor<1x2x3xf32>, tensor<2x2x1xf32>) -> tensor<1x2x3xf32>
  return
}

// -----

func.func @dynamic_groups(%a: tensor<1x2x3xf32>, %b: tensor<?x1x1xf32>) {
  // expected-error @+1 {{a grouped weight needs a static shape}}
  %0 = kiln.conv %a, %b strides [1] dilations [1] pads [0, 0] groups 2 : (tensor<1x2x3xf32>, tensor<?x1x1xf32>) -> tensor<1x2x3xf32>
  return
}

// -----

func.func @filters(%a: tensor<1x2x3xf32>, %b: tensor<3x1x1xf32>) {
  // expected-error @+1 {{3 filters do not divide into 2 groups}}
  %0 = kiln.conv %a, %b strides [1] dilations [1] pads [0, 0] groups 2 : (tensor<1x2x3xf32>, tensor<3x1x1xf32>) -> tensor<1x2x3xf32>
  return
}

// -----

func.func @channels(%a: tensor<1x2x3xf32>, %b: tensor<2x3x1xf32>) {
  // expected-error @+1 {{the input has 2 channels but the weight expects 3}}
  %0 = kiln.conv %a, %b strides [1] dilations [1] pads [0, 0] : (tensor<1x2x3xf32>, tensor<2x3x1xf32>) -> tensor<1x2x3xf32>
  return
}

// -----

func.func @attention_rank(%a: tensor<2x3xf32>) {
  // expected-error @+1 {{must be [batch, heads, length, features]}}
  %0 = kiln.attention %a, %a, %a scale 1.0 : (tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @key_batch(%a: tensor<1x4x3x5xf32>, %b: tensor<2x4x3x5xf32>) {
  // expected-error @+1 {{query has batch 1 but key has 2}}
  %0 = kiln.attention %a, %b, %b scale 1.0 : (tensor<1x4x3x5xf32>, tensor<2x4x3x5xf32>, tensor<2x4x3x5xf32>) -> tensor<1x4x3x5xf32>
  return
}

// -----

func.func @value_batch(%a: tensor<1x4x3x5xf32>, %b: tensor<2x4x3x5xf32>) {
  // expected-error @+1 {{key has batch 1 but value has 2}}
  %0 = kiln.attention %a, %a, %b scale 1.0 : (tensor<1x4x3x5xf32>, tensor<1x4x3x5xf32>, tensor<2x4x3x5xf32>) -> tensor<1x4x3x5xf32>
  return
}

// -----

func.func @key_heads(%a: tensor<1x4x3x5xf32>, %b: tensor<1x3x3x5xf32>) {
  // expected-error @+1 {{4 query heads cannot share 3 key heads}}
  %0 = kiln.attention %a, %b, %b scale 1.0 : (tensor<1x4x3x5xf32>, tensor<1x3x3x5xf32>, tensor<1x3x3x5xf32>) -> tensor<1x4x3x5xf32>
  return
}

// -----

func.func @value_heads(%a: tensor<1x4x3x5xf32>, %b: tensor<1x2x3x5xf32>) {
  // expected-error @+1 {{key has 4 heads but value has 2}}
  %0 = kiln.attention %a, %a, %b scale 1.0 : (tensor<1x4x3x5xf32>, tensor<1x4x3x5xf32>, tensor<1x2x3x5xf32>) -> tensor<1x4x3x5xf32>
  return
}

// -----

func.func @value_length(%a: tensor<1x4x3x5xf32>, %b: tensor<1x4x2x5xf32>) {
  // expected-error @+1 {{key has length 3 but value has 2}}
  %0 = kiln.attention %a, %a, %b scale 1.0 : (tensor<1x4x3x5xf32>, tensor<1x4x3x5xf32>, tensor<1x4x2x5xf32>) -> tensor<1x4x3x5xf32>
  return
}

// -----

func.func @key_features(%a: tensor<1x4x3x5xf32>, %b: tensor<1x4x3x6xf32>) {
  // expected-error @+1 {{query has 5 features but key has 6}}
  %0 = kiln.attention %a, %b, %b scale 1.0 : (tensor<1x4x3x5xf32>, tensor<1x4x3x6xf32>, tensor<1x4x3x6xf32>) -> tensor<1x4x3x5xf32>
  return
}

// -----

func.func @mask_type(%a: tensor<1x4x3x5xf32>, %b: tensor<3xi32>) {
  // expected-error @+1 {{mask must hold f32 or i1}}
  %0 = kiln.attention %a, %a, %a mask %b scale 1.0 : (tensor<1x4x3x5xf32>, tensor<1x4x3x5xf32>, tensor<1x4x3x5xf32>, tensor<3xi32>) -> tensor<1x4x3x5xf32>
  return
}

// -----

func.func @mask_rank(%a: tensor<1x4x3x5xf32>, %b: tensor<1x1x1x1x3xi1>) {
  // expected-error @+1 {{mask has more than 4 dimensions}}
  %0 = kiln.attention %a, %a, %a mask %b scale 1.0 : (tensor<1x4x3x5xf32>, tensor<1x4x3x5xf32>, tensor<1x4x3x5xf32>, tensor<1x1x1x1x3xi1>) -> tensor<1x4x3x5xf32>
  return
}

// -----

func.func @mask_size(%a: tensor<1x4x3x5xf32>, %b: tensor<2xi1>) {
  // expected-error @+1 {{mask has size 2 where the scores have 3}}
  %0 = kiln.attention %a, %a, %a mask %b scale 1.0 : (tensor<1x4x3x5xf32>, tensor<1x4x3x5xf32>, tensor<1x4x3x5xf32>, tensor<2xi1>) -> tensor<1x4x3x5xf32>
  return
}

// -----

func.func @axis(%a: tensor<2xf32>) {
  // expected-error @+1 {{axis 1 is out of range for rank 1}}
  %0 = kiln.softmax %a axis 1 : tensor<2xf32>
  return
}

// -----

func.func @axes(%a: tensor<2x3xf32>) {
  // expected-error @+1 {{axes must be ascending and distinct}}
  %0 = kiln.layer_norm %a axes [1, 0] epsilon 1.0 : tensor<2x3xf32>
  return
}

// -----

func.func @parameter_rank(%a: tensor<2x3xf32>, %b: tensor<1x3xf32>) {
  // expected-error @+1 {{parameters must have rank 1, but one is [1, 3]}}
  %0 = kiln.batch_norm %a scale %b bias %b mean %b variance %b epsilon 1.0 : (tensor<2x3xf32>, tensor<1x3xf32>, tensor<1x3xf32>, tensor<1x3xf32>, tensor<1x3xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @parameter_size(%a: tensor<2x3xf32>, %b: tensor<2xf32>) {
  // expected-error @+1 {{a parameter has 2 values but the input has 3 channels}}
  %0 = kiln.batch_norm %a scale %b bias %b mean %b variance %b epsilon 1.0 : (tensor<2x3xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<2x3xf32>
  return
}

// -----

func.func @negative_size(%a: tensor<2xf32>) {
  // expected-error @+1 {{size -3 is negative}}
  %0 = kiln.broadcast %a to [-3, 2] : tensor<2xf32> -> tensor<2xf32>
  return
}

// -----

func.func @too_large(%a: tensor<f32>) {
  // expected-error @+1 {{is negative or too large}}
  %0 = kiln.broadcast %a to [1000000000, 1000000000] : tensor<f32> -> tensor<1000000000x1000000000xf32>
  return
}

// -----

func.func @reshape(%a: tensor<6xf32>) {
  // expected-error @+1 {{cannot reshape 6 elements into 4}}
  %0 = kiln.reshape %a to [2, 2] : tensor<6xf32> -> tensor<2x2xf32>
  return
}

// -----

func.func @broadcast_rank(%a: tensor<1x2xf32>) {
  // expected-error @+1 {{to the lower rank of [2]}}
  %0 = kiln.broadcast %a to [2] : tensor<1x2xf32> -> tensor<2xf32>
  return
}

// -----

func.func @broadcast_size(%a: tensor<2xf32>) {
  // expected-error @+1 {{cannot broadcast size 2 to 4}}
  %0 = kiln.broadcast %a to [4] : tensor<2xf32> -> tensor<4xf32>
  return
}

// -----

func.func @permutation(%a: tensor<2x2xf32>) {
  // expected-error @+1 {{permutation must name each of the 2 axes once}}
  %0 = kiln.transpose %a [1, 1] : (tensor<2x2xf32>) -> tensor<2x2xf32>
  return
}

// -----

func.func @stride(%a: tensor<2xf32>) {
  // expected-error @+1 {{a stride is zero}}
  %0 = kiln.slice %a offsets [0] sizes [2] strides [0] : tensor<2xf32> -> tensor<2xf32>
  return
}

// -----

func.func @slice_start(%a: tensor<2xf32>) {
  // expected-error @+1 {{the slice reads element -1}}
  %0 = kiln.slice %a offsets [0] sizes [2] strides [-1] : tensor<2xf32> -> tensor<2xf32>
  return
}

// -----

func.func @slice_end(%a: tensor<2xf32>) {
  // expected-error @+1 {{the slice needs 3 elements but has 2}}
  %0 = kiln.slice %a offsets [1] sizes [2] strides [1] : tensor<2xf32> -> tensor<2xf32>
  return
}

// -----

func.func @pad_value(%a: tensor<2xf32>) {
  // expected-error @+1 {{value must have the type f32}}
  %0 = kiln.pad %a low [0] high [0] value(0 : i32) : tensor<2xf32> -> tensor<2xf32>
  return
}

// -----

func.func @no_inputs(%a: tensor<2xf32>) {
  // expected-error @+1 {{needs at least one input}}
  %0 = kiln.concat axis 0 : () -> tensor<2xf32>
  return
}

// -----

func.func @concat_rank(%a: tensor<2xf32>, %b: tensor<1x2xf32>) {
  // expected-error @+1 {{inputs differ in rank}}
  %0 = kiln.concat %a, %b axis 0 : (tensor<2xf32>, tensor<1x2xf32>) -> tensor<2xf32>
  return
}

// -----

func.func @concat_size(%a: tensor<1x2xf32>, %b: tensor<1x3xf32>) {
  // expected-error @+1 {{inputs have sizes 2 and 3 on axis 1}}
  %0 = kiln.concat %a, %b axis 0 : (tensor<1x2xf32>, tensor<1x3xf32>) -> tensor<1x2xf32>
  return
}

// -----

func.func @missing_blob() {
  // expected-error @+1 {{resource 'absent' must hold 8 bytes, but holds 0}}
  %0 = kiln.constant dense_resource<absent> : tensor<2xf32>
  return
}

// -----

func.func @sparse() {
  // expected-error @+1 {{value must be dense or dense_resource}}
  %0 = kiln.constant sparse<[[0]], [1.0]> : tensor<2xf32>
  return
}

// -----

func.func @launch_sizes(%a: tensor<?xf32>) {
  // expected-error @+1 {{needs a size for each of the 1 dynamic dimensions}}
  %0 = kiln.launch @launch_sizes(%a) : (tensor<?xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @launch_callee(%a: tensor<2xf32>) {
  // expected-error @+1 {{calls @absent, which does not exist}}
  %0 = kiln.launch @absent(%a) : (tensor<2xf32>) -> tensor<2xf32>
  return
}

// -----

// expected-error @+1 {{unknown attribute}}
func.func private @attribute(tensor<?xf32> {kiln.shape = "x"})

// -----

// expected-error @+1 {{kiln.name must be a string}}
func.func private @name(tensor<?xf32> {kiln.name = 1})

// -----

// expected-error @+1 {{must hold one string for each dimension}}
func.func private @dims(tensor<?xf32> {kiln.dims = ["a", "b"]})
