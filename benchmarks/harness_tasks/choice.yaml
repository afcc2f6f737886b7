# The model chooses the likeliest ending of each sentence.
task: preheat_choice
dataset_path: json
dataset_kwargs: {data_files: {test: sentences.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: start
doc_to_choice: endings
doc_to_target: 0
metric_list: [{metric: acc}, {metric: acc_norm}]
