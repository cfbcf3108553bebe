- id: planc-validate
  name: planc validate
  description: Check plans against their schema, without a model.
  language: python
  entry: planc validate
  files: (^|/)plans/.*\.json$|(^|[/.])plan\.json$

- id: planc-check
  name: planc check
  description: "Compare a pruned graph with its golden file. Set args: [PLAN, MODEL, --golden, FILE]."
  language: python
  entry: planc check
  pass_filenames: false
  files: \.(json|onnx|onnx_data|data|npz|golden)$
