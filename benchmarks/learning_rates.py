"""Test accuracy of a pretrained ResNet-18 with a block, for each learning rate of the block.

python -m benchmarks.learning_rates FOLDER --block rema -R 0.125 --rates 1e-4 1e-3 1e-2

Training is that of `attnzoo compare --data`. The head and the norms train too, at a rate that is not searched.
"""

import argparse

import timm

from attnzoo import Candidate
from attnzoo.comparing.class_folders import read_class_folders
from attnzoo.comparing.classifier_hosts import data_config, with_classes
from attnzoo.comparing.finetuning import Recipe, Trainer
from attnzoo.comparing.hosts import Hosts
from attnzoo.comparing.trials import Trial
from attnzoo.utils.processes import Processes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
parser.add_argument("--block", default="rema")
parser.add_argument("-R", type=float, default=0.125)
parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 1e-3, 1e-2])
parser.add_argument("--host-rate", type=float, default=1e-2)
parser.add_argument("--everything", type=float, metavar="RATE", help="also train the host's other weights")
parser.add_argument("--live-statistics", action="store_true", help="let BatchNorm update its statistics")
parser.add_argument("--seeds", type=int, default=2)

if __name__ == "__main__":
    arguments = parser.parse_args()
    processes = Processes(None)
    folders = read_class_folders(arguments.folder, None, processes)
    hosts = Hosts(lambda: with_classes(timm.create_model("resnet18.a1_in1k", pretrained=True), len(folders.classes)))
    config = data_config(hosts.plain(), None, folders)
    recipe = Recipe(frozen_statistics=not arguments.live_statistics)
    recipe = recipe.resolve(len(folders.final.training), config["input_size"][-1], processes.device)
    trainer = Trainer(hosts.plain(), recipe, config, processes.device)

    def work(model, trial):
        rates = {"head": arguments.host_rate, "norms": arguments.host_rate}
        rates |= {"blocks": trial.settings["lr"]} if trial.settings else {}
        rates |= {"everything": arguments.everything} if arguments.everything else {}
        trainer.fit(model, folders.final.training, rates, trial.seed)
        return trainer.score(model, folders.final.scoring).accuracy

    print(recipe)
    block = Candidate(arguments.block, R=arguments.R)
    for seed in range(arguments.seeds):
        for trial in [Trial(Candidate(None), seed), *(Trial(block, seed, {"lr": lr}) for lr in arguments.rates)]:
            trial.run(hosts, work)
            print(f"{trial.describe()}: {trial.error or f'{trial.score:.2f}'}", flush=True)
