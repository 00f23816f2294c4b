"""The commands that rank items or users."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from palate.cli.inference_commands import load_model
from palate.cli.options import (
    MODEL_ARGUMENT,
    Boost,
    Encoding,
    FilterOptions,
    ItemArgument,
    ItemCount,
    ModelPath,
    OutputOptions,
    Ranking,
    Repeats,
    ThreadCount,
    UserOptions,
    Where,
)
from palate.exceptions import InvalidParameterError, PalateError
from palate.parameters import SimilarityOption


def recommend_items(
    model: Annotated[Path | None, MODEL_ARGUMENT] = None,
    all_users: Annotated[bool, Option("--all", help="A list for every user.")] = False,
    trending: Annotated[bool, Option("--trending", help="A list for nobody in particular.")] = False,
    n: ItemCount = 10,
    repeats: Repeats = None,
    why: Annotated[bool, Option("--why", help="Show the user's items that contributed most.")] = False,
    by: Ranking = None,
    worst: Annotated[bool, Option("--worst", help="List the lowest predictions.")] = False,
    seen: Annotated[Path | None, Option(metavar="FILE", help="Pairs already watched or bought.")] = None,
    boost: Boost = None,
    cap: Annotated[
        list[str] | None,
        Option(metavar="COLUMN:N", help="At most N items with one value, as in brand:2. Repeatable."),
    ] = None,
    diversity: Annotated[float, Option(metavar="X", help="From 0 to 1: items that are less alike.")] = 0,
    novelty: Annotated[float, Option(metavar="X", help="From 0 to 1: items that are less popular.")] = 0,
    unmatched: Annotated[
        Path | None, Option(metavar="FILE", help="Write the rows of --ratings that matched no item here.")
    ] = None,
    threads: ThreadCount = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run --all on a Ray cluster, or `local`.")
    ] = None,
    *,
    target: UserOptions,
    filters: FilterOptions,
    output: OutputOptions,
) -> None:
    """Recommend items to a known user, a session, a new user or all users.

    Repeat --user or --ratings for one list that suits a group.

    \b
    Examples:
      palate recommend films.palate --user 42 --genre Comedy --why
      palate recommend films.palate --ratings letterboxd.zip
      palate recommend shop.palate --history session.csv --no-repeats
      palate recommend shop.palate --user 7 --where 'price<20' --diversity 0.5
      palate recommend films.palate --all --out lists.parquet
    """
    input_paths = [model, seen, *target.get_paths(), *filters.get_paths()]
    writer = output.create_writer(*input_paths)
    fitted_model = load_model(model, has_ratings=target.ratings is not None)
    has_id_list = seen is not None or bool(filters.get_paths())
    _check_recommend_options(
        target, all_users=all_users, trending=trending, why=why, unmatched=unmatched, has_id_list=has_id_list
    )
    ranking_keywords = {
        "n": n,
        "by": by,
        "worst": worst,
        "repeats": repeats,
        "seen": seen,
        "boost": boost,
        "cap": cap,
        "diversity": diversity,
        "novelty": novelty,
        **filters.to_keywords(),
    }
    if has_id_list or target.history is not None:
        ranking_keywords["encoding"] = target.encoding
    if all_users:
        frames = fitted_model.iter_recommendations(threads=threads, cluster=cluster, **ranking_keywords)
        writer.write_rows(frames)
        return
    if cluster is not None:
        raise InvalidParameterError("cluster", "--cluster applies only to --all. Omit it for one user.")

    unmatched_writer = None
    if unmatched is not None:
        if writer.path is not None and unmatched.resolve() == writer.path.resolve():
            raise InvalidParameterError(
                "unmatched", f"--out and --unmatched both name {unmatched}. Give each its own file."
            )
        unmatched_writer = OutputOptions(out=unmatched).create_writer(*input_paths)
    matches = [
        fitted_model.match(path, scale=target.scale, encoding=target.encoding)
        for path in target.ratings or []
    ]
    recommendations = fitted_model.recommend(
        target.user,
        ratings=matches or None,
        history=target.history,
        trending=trending,
        why=why,
        **ranking_keywords,
    )
    if unmatched_writer is not None:
        unmatched_writer.write_rows(match.unmatched for match in matches)
    writer.write_rows(recommendations.drop("user") if writer.format == "table" else recommendations)


def _check_recommend_options(
    target: UserOptions,
    *,
    all_users: bool,
    trending: bool,
    why: bool,
    unmatched: Path | None,
    has_id_list: bool,
) -> None:
    """Reject conflicting options. With `has_id_list`, --encoding also applies to --seen and --only."""
    has_user = any(value is not None for value in (target.user, target.history, target.ratings))
    if [all_users, trending, has_user].count(True) != 1 or (target.history and target.ratings):
        raise PalateError(
            "Give exactly one of --user ID, --ratings FILE, --history FILE, --trending and --all. "
            "Only --user can be combined: with --history, or with --ratings for a group."
        )
    if why and all_users:
        raise InvalidParameterError(
            "why", "--why explains one list at a time. Use it with --user, --history or --ratings."
        )
    has_ratings_encoding = target.encoding is not None and not has_id_list and target.history is None
    if target.ratings is None and (unmatched is not None or target.scale is not None or has_ratings_encoding):
        raise PalateError("--unmatched, --scale and --encoding describe --ratings. Add that option.")


def rerank_candidates(
    model: ModelPath,
    candidates: Annotated[
        Path, Argument(metavar="CANDIDATES", help="A file of ids or titles, or a watchlist export.")
    ],
    by: Ranking = None,
    where: Where = None,
    boost: Boost = None,
    *,
    target: UserOptions,
    output: OutputOptions,
) -> None:
    """Order every candidate for a user, a session or a group.

    Items that the model does not know come last.

    \b
    Examples:
      palate rerank shop.palate results.csv --user 7
      palate rerank films.palate watchlist.csv --ratings ratings.csv
    """
    writer = output.create_writer(model, candidates, *target.get_paths())
    fitted_model = load_model(model, has_ratings=target.ratings is not None)
    writer.write_rows(
        fitted_model.rerank(candidates, by=by, where=where, boost=boost, **target.to_keywords())
    )


def list_similar_items(
    model: ModelPath,
    items: Annotated[list[str], Argument(metavar="ITEM...", help="Each item's id or title.")],
    n: ItemCount = 10,
    by: Annotated[SimilarityOption, Option(help="`basket` lists what is bought with them.")] = "similarity",
    encoding: Encoding = None,
    *,
    filters: FilterOptions,
    output: OutputOptions,
) -> None:
    """List the items that are like some items, or are bought with them.

    \b
    Examples:
      palate similar films.palate "The Matrix" -n 5
      palate similar shop.palate 17 42 --by basket
    """
    writer = output.create_writer(model, *filters.get_paths())
    writer.write_rows(load_model(model).similar(items, n, by=by, encoding=encoding, **filters.to_keywords()))


def list_audience(
    model: ModelPath,
    item: ItemArgument,
    n: Annotated[int, Option("-n", "--n", metavar="N", help="The number of users.")] = 10,
    repeats: Annotated[
        bool | None, Option(help="List users who have the item.  [default: on if repeats are common]")
    ] = None,
    *,
    output: OutputOptions,
) -> None:
    """List the users most likely to want an item.

    \b
    Example:
      palate audience shop.palate 42 -n 100 --out users.csv
    """
    writer = output.create_writer(model)
    writer.write_rows(load_model(model).audience(item, n, repeats=repeats))
