#!/bin/sh
# Usage: embed.sh TABLE FILE...
# Prints C source that defines TABLE, an array of EmbeddedFile with the bytes of each file.
set -eu
table=$1
shift

echo '#include "base/embedded.h"'
index=0
for file; do
    echo "static const unsigned char file${index}[] = {"
    od -An -v -tu1 "$file" | sed 's/[0-9][0-9]*/&,/g'
    echo '0};'
    index=$((index + 1))
done

echo "const EmbeddedFile ${table}[] = {"
index=0
for file; do
    name=${file##*/}
    echo "{\"${name%.*}\", (const char *)file$index, sizeof file$index - 1},"
    index=$((index + 1))
done
echo '{0}};'
