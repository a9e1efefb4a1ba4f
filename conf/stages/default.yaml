# Rows flow from top to bottom. A stage is a class; the keys beside `_target_` are its arguments.
load: {_target_: pipeline.stages.load.Load}
preprocess: {_target_: pipeline.stages.preprocess.Preprocess}
prefill: {_target_: pipeline.stages.prefill.Prefill}
decode: {_target_: pipeline.stages.decode.Decode}
write: {_target_: pipeline.stages.write.Write}
