#!/bin/bash
# WikiText-103, with its own validation split. Its rows are lines, and each article becomes a document.
REPOSITORY=Salesforce/wikitext
PATTERN='wikitext-103-raw-v1/*'
# shellcheck source=pipelines/corpus.bash
source "$(dirname "$0")/corpus.bash"

[[ ! -d $folder/wikitext-103-raw-v1 ]] || folder=$folder/wikitext-103-raw-v1

# An article starts at " = Title = "; a section's heading has more signs.
stream() {
    find_files "$1*.parquet" || stop "$folder holds no $1*.parquet"
    query_files "
        WITH lines AS (SELECT text, row_number() OVER () AS line FROM FILES),
             marked AS (SELECT *, count(*) FILTER (regexp_matches(text, '^ = [^=].* = \n?\$')) OVER (ORDER BY line) AS article FROM lines)
        SELECT string_agg(text, '' ORDER BY line) AS text FROM marked GROUP BY article ORDER BY article" |
        tokenize --format jsonl
}

stream train | shard "${to_shards[@]}" --val <(stream validation)
