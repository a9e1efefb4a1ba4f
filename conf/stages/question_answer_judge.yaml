# From rows that have a `topic`: write a question, answer it, judge the answer, and keep the good pairs.
# A template sees the row's fields, and each earlier answer under the name of its stage.
load: {_target_: pipeline.stages.load.Load}

question:
  _target_: pipeline.stages.generate.Generate
  prompt:
    template: 'Write one short question about {{ topic }}. Reply with the question alone.'
  sampling: {max_tokens: 64, temperature: 0.8, top_p: 0.9}

answer:
  _target_: pipeline.stages.generate.Generate
  prompt:
    template: '{{ question }} Answer in one or two sentences.'
  sampling: {max_tokens: 256, temperature: 0.3}

judge:
  _target_: pipeline.stages.generate.Generate
  prompt:
    template: |-
      Question: {{ question }}
      Answer: {{ answer }}

      Is the answer correct, and does it address the question? Reply in JSON, with "good" as true or false.
  sampling:
    max_tokens: 32
    temperature: 0.0
    schema:
      type: object
      properties: {good: {type: boolean}}
      required: [good]
      additionalProperties: false

keep: {_target_: pipeline.stages.keep.Keep, when: not cut_short and judge.good}
write: {_target_: pipeline.stages.write.Write}
