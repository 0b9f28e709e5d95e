/* Damages a folder's files at random, in place, and opens it each time: fuzz_loader FOLDER ROUNDS
 * A folder that opens must have its model file whole. */
#include <kronos_rt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char path[4096];
    unsigned char *whole;
    size_t size;
} file;

static file load(const char *folder, const char *name) {
    file loaded = {.whole = malloc(1 << 24)};
    snprintf(loaded.path, sizeof loaded.path, "%s/%s", folder, name);
    FILE *opened = fopen(loaded.path, "rb");
    loaded.size = fread(loaded.whole, 1, 1 << 24, opened);
    fclose(opened);
    return loaded;
}

static void store(const file *target, const unsigned char *bytes, size_t size) {
    FILE *opened = fopen(target->path, "wb");
    fwrite(bytes, 1, size, opened);
    fclose(opened);
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    file files[] = {load(arguments[1], "manifest.json"), load(arguments[1], "model.bin")};
    unsigned char *damaged = malloc((1 << 24) + 64);
    int refused = 0, rounds = atoi(arguments[2]);
    srand(0);
    for (int round = 0; round < rounds; round++) {
        const file *victim = &files[round % 5 == 0];
        size_t size = victim->size, reach = rand() % 2 ? 128 : size; /* What the loader reads first is at the start. */
        memcpy(damaged, victim->whole, size);
        size_t at = (size_t)rand() % reach, length = 1 + rand() % 32;
        switch (rand() % 4) {
        case 0: damaged[at] ^= 1 << rand() % 8; break;
        case 1: size = at; break;
        case 2: memset(damaged + at, rand() % 2 ? 0 : '9', length); break;
        default: memmove(damaged + at + length, damaged + at, size - at), size += length;
        }
        store(victim, damaged, size);
        kronos_model *model;
        kronos_status status = kronos_model_open(arguments[1], 1, &model);
        int is_whole = victim == files || (size == victim->size && !memcmp(damaged, victim->whole, size));
        if (status ? model || !*kronos_last_error() : !is_whole) return fprintf(stderr, "round %d\n", round), 1;
        refused += status != KRONOS_OK;
        kronos_model_close(model);
        store(victim, victim->whole, victim->size);
    }
    free(damaged), free(files[0].whole), free(files[1].whole);
    return refused < rounds / 3;
}
