# After creating and activating this environment, run: pip install '.[course]'
# binder/environment.yml is a copy, because Binder reads only that folder.
name: finetune-clinic
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu=2.13.0
  - pip
  - pip:  # conda-forge's Hugging Face packages lag behind
      - accelerate==1.16.0
      - datasets==5.2.0
      - papermill==2.7.0
      - peft==0.22.0
      - sentencepiece==0.2.3
      - tokenizers==0.23.3
      - transformers==5.27.1
