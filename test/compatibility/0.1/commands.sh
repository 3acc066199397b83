# Uses every command and flag, on the files in the current folder.
set -eu

# has FIELD...: the JSON on standard input has each of these, at any depth.
has() {
  local text field
  text=$(cat)
  for field; do
    grep -q "\"$field\":" <<<"$text" || { echo "no field $field" >&2 && return 1; }
  done
}

# ends_with STATUS COMMAND...
ends_with() {
  local status=0
  "${@:2}" 2>/dev/null || status=$?
  [ "$status" = "$1" ]
}

kiln --version
kiln --help
kiln compile model.mlir -o new.kiln --target native,neon --shape x=rows,12 --no-winograd --tuning none
kiln compile model.mlir -o libnew.so --emit shared --name layer
grep -q layer_load layer.h
for kind in kiln mlir llvm asm; do kiln compile model.mlir -o out --emit=$kind; done
for target in avx2 avx512 neon znver3; do kiln compile model.mlir --target $target --stop-after schedule; done
for target in sm_80 sm_89 sm_90a; do kiln compile model.mlir --target $target --emit ptx; done
for type in f16 bf16 tf32; do kiln compile model.mlir --precision $type --stop-after graph; done
for stage in import graph fusion linalg schedule loops host llvm; do
  kiln compile model.mlir --stop-after $stage -o $stage.mlir
done
kiln check linalg.mlir --input inputs.npz --expect expected.npz
kiln check model.mlir -O0 --input inputs.npz --expect expected.npz --rtol 1e-5 --atol 1e-5 --json | has outputs

for scheme in int8 fp8 w8 w4 ternary binary; do
  kiln compile model.mlir --target sm_89 --quantize $scheme --stop-after graph
done
python3 -m zipfile -e inputs.npz .
mkdir samples
python3 -m zipfile -c samples/0.npz x.npy
for method in mse percentile minmax; do
  kiln compile product.onnx -o out --quantize int8 --calibration samples --calibration-method $method --max-error 0.5
done

kiln run product.onnx --input x.npy
kiln run new.kiln --input x=x.npy --input count=count.npy --output outputs.npz --threads 2 --device cpu --verify --json |
  has outputs name dtype shape min max mean
kiln check model.kiln --entry main --input inputs.npz --expect outputs.npz
kiln inspect model.kiln --json |
  has compiler_version format_version target variants arch cpu features code_bytes runnable weight_bytes \
    entries inputs outputs kernels name dtype shape nodes schedule
kiln bench model.kiln --json | has median_ms min_ms p90_ms threads
kiln profile model.kiln --threads 1 --html profile.html --trace trace.json --json | has kernels schedule
kiln tune model.mlir --budget 0.001 --tuning tuning.jsonl --json | has kernels records tried
ends_with 1 kiln run missing.kiln
ends_with 2 kiln run model.kiln --no-such-flag

identity='func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }'
while read -r flag; do
  [[ $flag = *gpu* || $flag = *nvvm* ]] && target=sm_80 || target=avx2
  kiln-opt "$flag" <<<"module attributes {kiln.target = \"$target\"} { $identity }"
done <passes.txt
kiln-opt dialect.mlir
echo passed
