// Searches that build on sorting.

include "kiln/Composite/Base.td"

def Composite_SearchSortedOp : Composite_Op<"search_sorted"> {
  let summary = "Where values belong in sorted rows, by binary search";
  let description = [{
    The number of elements in the last dimension of `sorted` that are less than
    each value, or with `right` at most that. A list serves values of any shape;
    otherwise the other dimensions must agree.

    ```mlir
    %places = composite.search_sorted %edges, %x {right = true}
        : (tensor<?xf32>, tensor<4x?xf32>) -> tensor<4x?xi64>
    ```
  }];
  let arguments = (ins Kiln_Tensor:$sorted, Kiln_Tensor:$values,
                       DefaultValuedAttr<BoolAttr, "false">:$right);
  let decomposition =
      "return {searchSorted({b, getSorted()}, {b, getValues()}, getRight())};";
}

def Composite_UniqueOp : Composite_Op<"unique"> {
  let summary = "The distinct slices along one axis";
  let description = [{
    `values` holds them in ascending order, and `firsts` the position at which
    each first occurs. `inverse` says which of them each slice of `input` is, and
    `counts` how often each occurs. With `consecutive`, nothing is sorted and
    only neighbours merge. A NaN equals nothing.

    ```mlir
    %values, %firsts, %inverse, %counts = composite.unique %x {axis = 0}
        : (tensor<9xf32>) -> (tensor<?xf32>, tensor<?xi64>, tensor<9xi64>, tensor<?xi64>)
    ```
  }];
  let arguments = (ins Kiln_Tensor:$input, I64Attr:$axis,
                       DefaultValuedAttr<BoolAttr, "false">:$consecutive);
  let results = (outs Kiln_Tensor:$values, Kiln_Tensor:$firsts,
                      Kiln_Tensor:$inverse, Kiln_Tensor:$counts);
  let decomposition = [{
    return findUnique({b, getInput()}, getAxis(),
                      {.isConsecutive = getConsecutive()});
  }];
}
