// Every op of the dialect, with its optional parts, and every keyword.

!v = tensor<8xf32>
!i = tensor<8xi32>
!b = tensor<8xi1>
!m = tensor<4x8xf32>

func.func @elementwise(%x: !v, %i: !i) {
  %0 = kiln.constant dense<0.5> : tensor<f32>
  %1 = kiln.abs %x : !v
  %2 = kiln.erf %x : !v
  %3 = kiln.exp %x : !v
  %4 = kiln.gelu %x : !v
  %5 = kiln.log %x : !v
  %6 = kiln.neg %x : !v
  %7 = kiln.relu %x : !v
  %8 = kiln.sigmoid %x : !v
  %9 = kiln.sqrt %x : !v
  %10 = kiln.tanh %x : !v
  %11 = kiln.math floor %x : !v
  %12 = kiln.math ceil %x : !v
  %13 = kiln.math round %x : !v
  %14 = kiln.math sin %x : !v
  %15 = kiln.math cos %x : !v
  %16 = kiln.math tan %x : !v
  %17 = kiln.math asin %x : !v
  %18 = kiln.math acos %x : !v
  %19 = kiln.math atan %x : !v
  %20 = kiln.math sinh %x : !v
  %21 = kiln.math cosh %x : !v
  %22 = kiln.math asinh %x : !v
  %23 = kiln.math acosh %x : !v
  %24 = kiln.math atanh %x : !v
  %25 = kiln.math expm1 %x : !v
  %26 = kiln.math log1p %x : !v
  %27 = kiln.add %x, %x : (!v, !v) -> !v
  %28 = kiln.div %x, %x : (!v, !v) -> !v
  %29 = kiln.max %x, %x : (!v, !v) -> !v
  %30 = kiln.min %x, %x : (!v, !v) -> !v
  %31 = kiln.mul %x, %x : (!v, !v) -> !v
  %32 = kiln.pow %x, %x : (!v, !v) -> !v
  %33 = kiln.rem %x, %x : (!v, !v) -> !v
  %34 = kiln.sub %x, %x : (!v, !v) -> !v
  %35 = kiln.bitwise and %i, %i : (!i, !i) -> !i
  %36 = kiln.bitwise or %i, %i : (!i, !i) -> !i
  %37 = kiln.bitwise xor %i, %i : (!i, !i) -> !i
  %38 = kiln.bitwise shl %i, %i : (!i, !i) -> !i
  %39 = kiln.bitwise shr %i, %i : (!i, !i) -> !i
  %40 = kiln.compare eq %x, %x : (!v, !v) -> !b
  %41 = kiln.compare ne %x, %x : (!v, !v) -> !b
  %42 = kiln.compare lt %x, %x : (!v, !v) -> !b
  %43 = kiln.compare le %x, %x : (!v, !v) -> !b
  %44 = kiln.compare gt %x, %x : (!v, !v) -> !b
  %45 = kiln.compare ge %x, %x : (!v, !v) -> !b
  %46 = kiln.select %45, %x, %x : (!b, !v, !v) -> !v
  %47 = kiln.cast %x to i32 : (!v) -> !i
  return
}

func.func @shapes(%x: !m, %i: !i, %stack: tensor<?x4x8xf32>, %n: index, %fits: i1) {
  kiln.assert %fits, "{0} is too long" [%n]
  %0 = kiln.append %stack, %x : (tensor<?x4x8xf32>, !m) -> tensor<?x4x8xf32>
  %1 = kiln.argsort %x axis 1 first [5] descending : !m -> tensor<4x5xi64>
  %2 = kiln.broadcast %x to [%n, 4, 8] : !m -> tensor<?x4x8xf32>
  %3 = kiln.concat %x, %x axis 0 : (!m, !m) -> tensor<8x8xf32>
  %4 = kiln.gather %x, %i axis 1 : (!m, !i) -> !m
  %5 = kiln.iota [1, %n] : tensor<1x?xi64>
  %6 = kiln.pad %x low [0, 1] high [0, %n] value(0.0 : f32) : !m -> tensor<4x?xf32>
  %7 = kiln.reshape %x to [2, 16] : !m -> tensor<2x16xf32>
  %8 = kiln.scan sum %x axis 1 : !m
  %9 = kiln.scatter %x, %i, %x axis 1 combine sum : (!m, !i, !m) -> !m
  %10 = kiln.sizes [%n, 768] : tensor<2xi64>
  %11 = kiln.slice %x offsets [0, 7] sizes [%n, 3] strides [1, -3] : !m -> tensor<?x3xf32>
  %12 = kiln.transpose %x [1, 0] : (!m) -> tensor<8x4xf32>
  %13 = kiln.reduce sum %x axes [1] : (!m) -> tensor<4x1xf32>
  %14 = kiln.reduce mean %x axes [1] : (!m) -> tensor<4x1xf32>
  %15 = kiln.reduce prod %x axes [1] : (!m) -> tensor<4x1xf32>
  %16 = kiln.reduce max %x axes [1] : (!m) -> tensor<4x1xf32>
  %17 = kiln.reduce min %x axes [1] : (!m) -> tensor<4x1xf32>
  return
}

!image = tensor<1x8x8x8xf32>
!filters = tensor<8x4x1x1xf32>
!mask = tensor<1x1x8x8xi1>

func.func @layers(%x: !image, %w: !filters, %v: !v, %mask: !mask) {
  %0 = kiln.attention %x, %x, %x scale 0.125 : (!image, !image, !image) -> !image
  %1 = kiln.attention %x, %x, %x mask %mask scale 0.125 causal zero_rows masked : (!image, !image, !image, !mask) -> !image
  %2 = kiln.attention %x, %x, %x mask %mask scale 0.125 zero_rows nan : (!image, !image, !image, !mask) -> !image
  %3 = kiln.batch_norm %x scale %v bias %v mean %v variance %v epsilon 1.0e-5 : (!image, !v, !v, !v, !v) -> !image
  %4 = kiln.conv %x, %w strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] groups 2 channels_last : (!image, !filters) -> !image
  %5 = kiln.layer_norm %x axes [3] epsilon 1.0e-5 : !image
  %6 = kiln.matmul %x, %x : (!image, !image) -> !image
  %7 = kiln.pool max %x window [3, 3] strides [1, 1] dilations [1, 1] pads [1, 1, 1, 1] channels_last : (!image) -> !image
  %8 = kiln.rms_norm %x axes [3] epsilon 1.0e-5 : !image
  %9 = kiln.softmax %x axis 3 : !image
  return
}

!q = tensor<8x8xi8>
!s = tensor<f32>
!z = tensor<i8>
!groups = tensor<2x4x8xi8>

func.func @quantized(%x: tensor<8x8xf32>, %s: !s, %z: !z, %scales: tensor<2x8xf32>, %zeros: tensor<2x8xi8>,
                     %image: tensor<1x8x8x8xui8>, %filters: tensor<8x8x1x1xi8>,
                     %rows: tensor<3x2x4xi8>, %row_scales: tensor<3x2x1xf32>,
                     %w: !groups, %w_scales: tensor<2x1x8xf16>) {
  %0 = kiln.quantize %x scale %s zero %z to i8 : (tensor<8x8xf32>, !s, !z) -> !q
  %1 = kiln.dequantize %0 scale %s zero %z : (!q, !s, !z) -> tensor<8x8xf32>
  %2 = kiln.dequantize_groups %0 scale %scales zero %zeros axis 0 size 4
      : (!q, tensor<2x8xf32>, tensor<2x8xi8>) -> tensor<8x8xf32>
  %3 = kiln.quantized_matmul %0, %0 : (!q, !q) -> tensor<8x8xi32>
  %4 = kiln.quantized_conv %image, %filters strides [1, 1] dilations [1, 1] pads [0, 0, 0, 0] border 128 channels_last
      : (tensor<1x8x8x8xui8>, tensor<8x8x1x1xi8>) -> tensor<1x8x8x8xi32>
  %5 = kiln.grouped_matmul %rows scale %row_scales, %w scale %w_scales
      : (tensor<3x2x4xi8>, tensor<3x2x1xf32>, !groups, tensor<2x1x8xf16>) -> tensor<3x8xf32>
  return
}

!cache = tensor<?x3x16x32xf16>
!heads = tensor<8x3x8xf32>
!table = tensor<?x?xi32>

func.func @paged(%old: !cache, %x: !heads, %table: !table, %i: !i, %parts: tensor<8x3x?x9xf32>) {
  %0 = kiln.cache_write %old, %x, %x at %table, %i, %i : (!cache, !heads, !heads, !table, !i, !i) -> !cache
  %1 = kiln.paged_attention %x, %0 at %table, %i, %i scale 0.125 window 512 softcap 30.0
      : (!heads, !cache, !table, !i, !i) -> !heads
  %2 = kiln.merge_attention %parts : (tensor<8x3x?x9xf32>) -> !heads
  return
}

module @kernels {
  func.func @negate(%x: tensor<?xf32>) -> tensor<?xf32> {
    %0 = kiln.neg %x : tensor<?xf32>
    return %0 : tensor<?xf32>
  }
}

func.func @launch(%x: tensor<?xf32>, %n: index) {
  %0 = kiln.launch @kernels::@negate(%x) sizes(%n) : (tensor<?xf32>) -> tensor<?xf32>
  return
}

module @schedules attributes {test.all = [
  #kiln.schedule<map, tile = [1, 4], task = [8, 32], unroll = 6>,
  #kiln.schedule<attention, tile = [6, 16], task = [48, 64], depth = 64>,
  #kiln.schedule<winograd2, tile = [6, 16], task = [12, 32], pack = true>,
  #kiln.schedule<winograd4, tile = [6, 16], task = [12, 32], pack = true, prefetch = true>,
  #kiln.schedule<contraction, tile = [6, 16], task = [12, 64], outer = columns, split = rows, stage = true>,
  #kiln.schedule<contraction, tile = [4, 16], task = [64, 64], instruction = fma, sparse = 4>,
  #kiln.schedule<contraction, tile = [4, 16], task = [64, 64], instruction = dot2, bits = 8>,
  #kiln.schedule<contraction, tile = [4, 16], task = [64, 64], instruction = dot4, bits = 4>,
  #kiln.schedule<contraction, tile = [4, 16], task = [64, 64], instruction = popcount, bits = 1>,
  #kiln.schedule<contraction, tile = [64, 64], task = [128, 128], depth = 32, instruction = mma, slices = 2>,
  #kiln.schedule<contraction, tile = [64, 256], task = [128, 256], depth = 64, instruction = wgmma, stages = 4, tma = true>]} {}
