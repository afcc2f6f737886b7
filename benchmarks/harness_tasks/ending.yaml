# The right ending's loglikelihood gives a perplexity, and the accuracy says how often it is the greedy one.
task: preheat_ending
dataset_path: json
dataset_kwargs: {data_files: {test: sentences.jsonl}}
test_split: test
output_type: loglikelihood
doc_to_text: start
doc_to_target: "{{' ' + endings[0]}}"
metric_list: [{metric: perplexity}, {metric: acc}]
