"""Invented sample files for each known data set schema."""

from decimal import Decimal

GENRE_FLAGS = "|0|0|0|0|0|1|0|0|1" + "|0" * 10
HARBOUR_METADATA = {"title": "Harbour, The (1996)", "genres": ["Comedy", "Drama"], "year": 1996}
CAFE_METADATA = HARBOUR_METADATA | {"title": "Café, The (1996)"}
TIMESTAMP = 980_000_000

# Per data set: the files (ratings first), their encoding, the expected rows and the first item's metadata.
SAMPLE_DATASETS = {
    "100K": (
        {
            "u.data": f"7\t42\t4\t{TIMESTAMP}\n",
            "u1.base": f"8\t42\t1\t{TIMESTAMP}\n",
            "u.item": f"42|Café, The (1996)|07-Mar-1997||http://example.org/42{GENRE_FLAGS}\n267|unknown|||{GENRE_FLAGS}\n",
            "u.user": "7|31|F|writer|02139\n",
        },
        "latin-1",
        [(7, 42, 4, TIMESTAMP)],
        CAFE_METADATA,
    ),
    "1M": (
        {
            "ratings.dat": f"7::42::4::{TIMESTAMP}\n",
            "movies.dat": "42::Café, The (1996)::Comedy|Drama\n",
            "users.dat": "7::F::25::20::02139\n",
        },
        "latin-1",
        [(7, 42, 4, TIMESTAMP)],
        CAFE_METADATA,
    ),
    "10M": (
        {
            "ratings.dat": f"7::42::4.5::{TIMESTAMP}\n",
            "movies.dat": '42::"Café": Part II (1996)::(no genres listed)\n43::B::IMAX\n',
            "tags.dat": f"7::42::5::{TIMESTAMP}\n",
        },
        "utf-8",
        [(7, 42, 4.5, TIMESTAMP)],
        {"title": '"Café": Part II (1996)', "genres": None, "year": 1996},
    ),
    "CSV editions": (
        {
            "ratings.csv": f"userId,movieId,rating,timestamp\n7,42,3.5,{TIMESTAMP}\n",
            "movies.csv": 'movieId,title,genres\n42,"Harbour, The (1996) ",Comedy|Drama\n',
            "links.csv": "movieId,imdbId,tmdbId\n42,0012345,678\n",
        },
        "utf-8",
        [(7, 42, 3.5, TIMESTAMP)],
        HARBOUR_METADATA | {"imdb": 12345, "tmdb": 678},
    ),
    "edx": (
        {
            "edx.csv": '"","userId","movieId","rating","timestamp","title","genres"\n'
            '"1",7,42,3.5,9.8e+08,"Harbour, The (1996)","Comedy|Drama"\n"2",1e+05,43,4,NA,NA,NA\n'
        },
        "utf-8",
        [(7, 42, 3.5, TIMESTAMP), (100000, 43, 4, None)],
        HARBOUR_METADATA,
    ),
    "edx by write.csv2": (
        {
            "edx.csv": '"";"userId";"movieId";"rating";"timestamp";"title";"genres"\n'
            f'"1";7;42;3,5;{TIMESTAMP};"Harbour, The (1996)";"Comedy|Drama"\n'
        },
        "utf-8",
        [(7, 42, 3.5, TIMESTAMP)],
        HARBOUR_METADATA,
    ),
    "Netflix": (
        {
            "combined_data_1.txt": "42:\n700123,4,2004-03-09\n43:\n6,1,2004-03-09\n",
            "movie_titles.csv": "42,1996,Salt, Smoke and Café\n43,NULL,B\n",
        },
        "latin-1",
        [(700123, 42, 4, 1078790400), (6, 43, 1, 1078790400)],
        {"title": "Salt, Smoke and Café", "year": 1996},
    ),
    "MovieTweetings": (
        {
            "ratings.dat": f"7::0012345::0::{TIMESTAMP}\n",
            "movies.dat": "0012345::Café, The (1996)::Comedy|Drama\n",
            "users.dat": "7::123456\n",
        },
        "utf-8",
        [(7, "0012345", 0, TIMESTAMP)],
        CAFE_METADATA | {"imdb": 12345},
    ),
    "Amazon 2023": (
        {
            "Books.csv": f"user_id,parent_asin,rating,timestamp,history\n"
            f"AEXAMPLE,0001234567,4.0,{TIMESTAMP}123,B1 B2\n"
        },
        "ascii",
        [("AEXAMPLE", "0001234567", 4, Decimal(f"{TIMESTAMP}.123"))],
        None,
    ),
    "Book-Crossing": (
        {
            "BX-Book-Ratings.csv": '"User-ID";"ISBN";"Book-Rating"\n"7";"000123456X";"8"\n"7";"º12";"0"\n',
            "BX-Books.csv": '"ISBN";"Book-Title";"Book-Author";"Year-Of-Publication";"Publisher"\n'
            '"000123456X";"The \\"Café\\"; a tale";"A";"1996";"B &amp; C"\n',
            "BX-Users.csv": '"User-ID";"Location";"Age"\n"7";"here, there";NULL\n',
        },
        "latin-1",
        [(7, "000123456X", 8)],
        {"title": 'The "Café"; a tale', "year": 1996, "author": "A", "Publisher": "B &amp; C"},
    ),
    "Anime": (
        {
            "rating.csv": "user_id,anime_id,rating\n7,42,9\n7,43,-1\n",
            "anime.csv": "anime_id,name,genre,type,episodes,rating,members\n"
            '42,Café,"Comedy, Drama",TV,1,9.1,5\n',
        },
        "utf-8",
        [(7, 42, 9)],
        {
            "title": "Café",
            "genres": ["Comedy", "Drama"],
            "type": "TV",
            "episodes": 1,
            "rating": 9.1,
            "members": 5,
        },
    ),
    "Jester": (
        {"jester-data-1.csv": "2,-7.25,99,0.00,99\n1,99,99,99,9.5\n"},
        "ascii",
        [(1, 1, -7.25), (1, 3, 0), (2, 4, 9.5)],
        None,
    ),
    "RecBole": (
        {
            "films.inter": f"user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
            f"7\t42\t4\t{TIMESTAMP}\n",
            "films.item": "item_id:token\tmovie_title:token_seq\trelease_year:token\tclass:token_seq\n"
            "42\tThe Café\t1996\tComedy Drama\n",
            "films.user": "user_id:token\tage:token\n7\t25\n",
        },
        "utf-8",
        [(7, 42, 4, TIMESTAMP)],
        HARBOUR_METADATA | {"title": "The Café"},
    ),
    "RecBole with sentinels": (
        {"mine.inter": "user_id:token\titem_id:token\trating:float\n7\t42\t4\n7\t43\t-1\n8\t43\t10\n"},
        "utf-8",
        [(7, 42, 4), (8, 43, 10)],
        None,
    ),
}


def write_files(directory, files, encoding="utf-8", newline="\n"):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding, newline=newline)
    return directory
