// One product under three hand-written schedules, from naive to tuned. They
// give the same values, and the profile shows what each step gains.
//
//   build/bin/kiln profile examples/schedules.mlir --shape x=384,1024 --threads 1

// One row of sums at a time: each multiply-add waits for the one before, and
// all of w is read again for each row.
#naive = #kiln.schedule<contraction, tile = [1, 16], task = [6, 1024]>

// Six rows of sums stay in registers and share each load of w. But those loads
// are a page apart, so they compete for the same few places in the cache.
#tiled = #kiln.schedule<contraction, tile = [6, 16], task = [6, 1024], unroll = 4>

// A kernel of its own first packs w into contiguous panels. Each panel then
// serves a block of rows that stays in cache, while the next is prefetched.
#tuned = #kiln.schedule<contraction, tile = [6, 16], task = [48, 256], unroll = 4,
                        outer = columns, pack = true, prefetch = true>

!rows = tensor<?x1024xf32>
!weights = tensor<1024x1024xf32>

func.func @main(%x: !rows {kiln.name = "x", kiln.dims = ["rows", ""]}, %w: !weights {kiln.name = "w"})
    -> (!rows {kiln.name = "naive"}, !rows {kiln.name = "tiled"}, !rows {kiln.name = "tuned"}) {
  %naive = kiln.matmul %x, %w {kiln.schedule = #naive} : (!rows, !weights) -> !rows loc("naive")
  %tiled = kiln.matmul %x, %w {kiln.schedule = #tiled} : (!rows, !weights) -> !rows loc("tiled")
  %tuned = kiln.matmul %x, %w {kiln.schedule = #tuned} : (!rows, !weights) -> !rows loc("tuned")
  return %naive, %tiled, %tuned : !rows, !rows, !rows
}
