"""The command-line arguments that select a data set and its train/test split."""

import argparse

from internals import SPLIT_METHODS, split_by_holdout

import palate


def add_split_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a data set's name, or a ratings file, directory or ZIP")
    parser.add_argument("--split", choices=SPLIT_METHODS, default="random")
    parser.add_argument("--holdout", metavar="FILE", help="a test set, instead of a split")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the split")


def load_split(arguments: argparse.Namespace) -> tuple[palate.Ratings, palate.Ratings]:
    ratings = palate.read(arguments.data)
    if arguments.holdout:
        return split_by_holdout(ratings, palate.read(arguments.holdout))
    return palate.split(ratings, arguments.split, seed=arguments.seed)
