"""This package describes, as data, how a model spells its reasoning and its tool calls. docs/reply-formats.md has more.

| module | job |
|---|---|
| `spelling` | text with slots, such as `<function={name}>`, of which every description is made |
| `framing` | the markers around reasoning and answers, with the table of those that cannot be derived |
| `calls` | what surrounds a call's arguments, with the one reader and the one grammar of that |
| `json_arguments`, `tagged_arguments`, `literal_arguments` | a reader and a grammar for each syntax of arguments |
| `json_calls`, `tagged_values`, `literals`, `parameters` | their parts: JSON in any layout, types, and schemas |
| `history` | the shape in which a template takes earlier calls and reasoning back |
| `probes`, `derivation` | render made-up turns with the chat template, and cut the results into a description |
| `declared/` | follows a checkpoint's `response_template` |
"""
