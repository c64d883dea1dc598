// What the kernels that use subgroups start with. SUBGROUP is their size, or 0 to leave it open.

#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif

#if SUBGROUP == 0
#define SUBGROUP_SIZE
#elif defined(cl_qcom_reqd_sub_group_size)
#pragma OPENCL EXTENSION cl_qcom_reqd_sub_group_size : enable
#if SUBGROUP == 128
#define SUBGROUP_SIZE __attribute__((qcom_reqd_sub_group_size("full")))
#else
#define SUBGROUP_SIZE __attribute__((qcom_reqd_sub_group_size("half")))
#endif
#elif SUBGROUP == 128
#define SUBGROUP_SIZE  // Only Adreno has that many, and no result depends on it.
#else
#define SUBGROUP_SIZE __attribute__((intel_reqd_sub_group_size(SUBGROUP)))
#endif
