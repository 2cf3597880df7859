/* @TITLE@.
 *
 * colltune_ranking() returns the same ranking as `colltune select`. This file has no dependencies.
 */
#ifndef COLLTUNE_TABLE_H
#define COLLTUNE_TABLE_H

struct colltune_rule {
    unsigned long long from_bytes;
    unsigned first_name;
};

struct colltune_layout {
    const char *collective;
    unsigned nodes, ranks_per_node, ranks, measured, first_rule, rules;
};

static const char *const colltune_names[] = {
@NAMES@
    0};

static const struct colltune_rule colltune_rules[] = {
@RULES@
    {0, 0}};

static const struct colltune_layout colltune_layouts[] = {
@LAYOUTS@
    {0, 0, 0, 0, 0, 0, 0}};

/* Matches the collective's name. Single-node and multi-node layouts never match each other. */
static inline int colltune_matches(const struct colltune_layout *entry, const char *collective,
                                    unsigned nodes)
{
    const char *name = entry->collective;
    while (*name && *name == *collective)
        name++, collective++;
    return *name == *collective && (entry->nodes == 1) == (nodes == 1);
}

static inline double colltune_ratio(unsigned a, unsigned b)
{
    return a > b ? (double)a / b : (double)b / a;
}

/* Returns the nearest layout, or 0 beyond the extrapolation limit. Call it once per communicator. */
static inline const struct colltune_layout *colltune_layout_for(
    const char *collective, unsigned nodes, unsigned ranks_per_node, unsigned ranks)
{
    const unsigned long long per_node_factor = @REACH_RANKS_PER_NODE@;
    unsigned long long node_factor = 1;
    const struct colltune_layout *entry, *nearest = 0;
    double min_distance = 0;
    unsigned bounds_met = 0; /* one bit per lower and upper bound on nodes and ranks per node */
    if (!nodes || !ranks_per_node || !ranks)
        return 0;
    /* The extrapolation limit is lower for a table measured on few nodes. */
    for (entry = colltune_layouts; entry->collective; entry++)
        if (colltune_matches(entry, collective, nodes) && entry->measured &&
            1ull * entry->nodes * entry->nodes / 2 > node_factor)
            node_factor = 1ull * entry->nodes * entry->nodes / 2;
    if (node_factor > @REACH_NODES@)
        node_factor = @REACH_NODES@;
    for (entry = colltune_layouts; entry->collective; entry++) {
        double distance;
        if (!colltune_matches(entry, collective, nodes))
            continue;
        if (entry->measured)
            bounds_met |= (entry->nodes <= nodes * node_factor) |
                       (nodes <= entry->nodes * node_factor) << 1 |
                       (entry->ranks_per_node <= ranks_per_node * per_node_factor) << 2 |
                       (ranks_per_node <= entry->ranks_per_node * per_node_factor) << 3;
        distance = colltune_ratio(entry->nodes, nodes) *
                   colltune_ratio(entry->ranks_per_node, ranks_per_node) *
                   colltune_ratio(entry->ranks, ranks);
        /* Prefer layouts whose rank count is a power of two exactly if `ranks` is. */
        if (!(entry->ranks & (entry->ranks - 1)) != !(ranks & (ranks - 1)))
            distance *= 1e30;
        if (!nearest || distance < min_distance)
            nearest = entry, min_distance = distance;
    }
    return bounds_met == 15 ? nearest : 0;
}

/* Returns algorithm names, fastest first, then "default", then 0. Use the first applicable one.
 * `bytes` is the vector for allreduce, reduce, bcast and reduce_scatter, else one rank's block. */
static inline const char *const *colltune_ranking(const struct colltune_layout *layout,
                                                  unsigned long long bytes)
{
    static const char *const untuned[] = {"default", 0};
    const struct colltune_rule *rule;
    if (!layout)
        return untuned;
    rule = colltune_rules + layout->first_rule + layout->rules - 1;
    while (rule->from_bytes > bytes)
        rule--;
    return colltune_names + rule->first_name;
}

/* Returns the top-ranked algorithm for a call. */
static inline const char *colltune_select(const char *collective, unsigned nodes,
                                          unsigned ranks_per_node, unsigned long long bytes)
{
    return *colltune_ranking(
        colltune_layout_for(collective, nodes, ranks_per_node, nodes * ranks_per_node), bytes);
}

#endif
