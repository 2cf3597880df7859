__kernel void colltune_batch(genome genes, __global double *fitness, uint count) {
    __local double parts[WORK_ITEMS];
#if WORK_ITEMS == 1
    size_t individual = get_global_id(0);
    if (individual < count)
        fitness[individual] = colltune_evaluate(genes + individual * GENES, parts);
#else
    size_t individual = get_group_id(0);
    double value = colltune_evaluate(genes + individual * GENES, parts);
    if (get_local_id(0) == 0)
        fitness[individual] = value;
#endif
}
