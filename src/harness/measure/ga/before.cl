// Definitions available to the fitness function. GENES and WORK_ITEMS are defined before this file.
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

typedef __global const double *genome;

// The work-group reduction needs local memory, which only a kernel can declare, so pass it in.
#define evaluate(x) colltune_evaluate(x, __local double *colltune_parts)

#if WORK_ITEMS == 1
#define FOR_EACH(i, count) for (int i = 0; i < (count); i++)
#define TOTAL(part) (part)
#else
#define FOR_EACH(i, count) for (int i = get_local_id(0); i < (count); i += WORK_ITEMS)
#define TOTAL(part) colltune_total(part, colltune_parts)

double colltune_total(double part, __local double *parts) {
    int item = get_local_id(0);
    parts[item] = part;
    for (int step = 1; step < WORK_ITEMS; step *= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if ((item & (2 * step - 1)) == 0 && item + step < WORK_ITEMS)
            parts[item] += parts[item + step];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    double total = parts[0];
    barrier(CLK_LOCAL_MEM_FENCE);
    return total;
}
#endif
