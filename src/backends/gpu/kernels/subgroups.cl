// What the kernels that use subgroups start with. SUBGROUP is their size, or 0 to leave it open.

#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif

#if SUBGROUP == 0
#define SUBGROUP_SIZE
#elif defined(cl_qcom_reqd_sub_group_size)
#pragma OPENCL EXTENSION cl_qcom_reqd_sub_group_size : enable
// Adreno's subgroups are half a wave or a whole one, and only 64 lanes are ever asked for.
#define SUBGROUP_SIZE __attribute__((qcom_reqd_sub_group_size("half")))
#else
#define SUBGROUP_SIZE __attribute__((intel_reqd_sub_group_size(SUBGROUP)))
#endif
