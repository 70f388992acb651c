# Teaches distilgpt2 to write positive film reviews. A few minutes on a CPU that has bf16.
recipe: train_ppo

model_name_or_path: distilbert/distilgpt2
reward_model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
reward_label: POSITIVE
inline_prompts: # --prompts takes their place.
  [
    The film is, This movie was, The plot, The acting in this, I thought the ending, The director has made,
    As a comedy it, The script is, After two hours I, The cast, Compared with the book, The sequel,
    What struck me was, The first half, Most viewers will, The music and the, It is hard to, The lead actor,
    "For a thriller,", The special effects, My friends and I, The characters are, This documentary, In the final scene,
    The dialogue, Critics have called it, The story of a, I went in expecting, The remake, Children will find it,
    The camera work, "All in all,",
  ]
output_dir: runs/ppo-sentiment

num_layers_unfrozen: 2
max_new_tokens: 20
num_rounds: 48
num_rollouts: 32
chunk_size: 32
ppo_epochs: 2
init_kl_coef: 0.03
per_device_train_batch_size: 16
per_device_eval_batch_size: 64
learning_rate: 2.0e-4
lr_scheduler_type: linear
warmup_steps: 8
bf16: true

logging_steps: 4
eval_steps: 96
save_steps: 48
