from hf_pretrain.cli import main

main()
