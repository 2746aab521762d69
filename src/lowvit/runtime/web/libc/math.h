// All that the runtime needs of it. Each is one instruction.
#define INFINITY __builtin_inff()
#define fabs __builtin_fabs
#define rintf __builtin_rintf
#define sqrtf __builtin_sqrtf
