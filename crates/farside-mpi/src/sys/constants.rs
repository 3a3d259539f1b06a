//! The predefined handles: a variable's address in Open MPI, and a number in MPICH.
//! `tools/mpi/collectives.c` uses each of them through the real headers.

use std::ffi::CStr;

use farside::Op;

#[derive(Clone, Copy)]
pub struct Constant {
    pub open_mpi: &'static CStr,
    pub mpich: u32,
}

const fn constant(open_mpi: &'static CStr, mpich: u32) -> Constant {
    Constant { open_mpi, mpich }
}

pub const COMM_NULL: Constant = constant(c"ompi_mpi_comm_null", 0x0400_0000);
pub const COMM_WORLD: Constant = constant(c"ompi_mpi_comm_world", 0x4400_0000);
pub const DATATYPE_NULL: Constant = constant(c"ompi_mpi_datatype_null", 0x0c00_0000);
pub const BYTE: Constant = constant(c"ompi_mpi_byte", 0x4c00_010d);

/// The standard's groups of types, which say what operators apply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Class {
    Signed,
    Unsigned,
    /// Takes no logical operator.
    FortranInteger,
    Float,
    Byte,
    /// Is only moved.
    Other,
}

/// Types whose elements have no gaps.
pub const DATATYPES: &[(Constant, Class)] = &[
    (BYTE, Class::Byte),
    (constant(c"ompi_mpi_signed_char", 0x4c00_0118), Class::Signed),
    (constant(c"ompi_mpi_short", 0x4c00_0203), Class::Signed),
    (constant(c"ompi_mpi_int", 0x4c00_0405), Class::Signed),
    (constant(c"ompi_mpi_long", 0x4c00_0807), Class::Signed),
    (constant(c"ompi_mpi_long_long_int", 0x4c00_0809), Class::Signed),
    (constant(c"ompi_mpi_int8_t", 0x4c00_0137), Class::Signed),
    (constant(c"ompi_mpi_int16_t", 0x4c00_0238), Class::Signed),
    (constant(c"ompi_mpi_int32_t", 0x4c00_0439), Class::Signed),
    (constant(c"ompi_mpi_int64_t", 0x4c00_083a), Class::Signed),
    (constant(c"ompi_mpi_unsigned_char", 0x4c00_0102), Class::Unsigned),
    (constant(c"ompi_mpi_unsigned_short", 0x4c00_0204), Class::Unsigned),
    (constant(c"ompi_mpi_unsigned", 0x4c00_0406), Class::Unsigned),
    (constant(c"ompi_mpi_unsigned_long", 0x4c00_0808), Class::Unsigned),
    (constant(c"ompi_mpi_unsigned_long_long", 0x4c00_0819), Class::Unsigned),
    (constant(c"ompi_mpi_uint8_t", 0x4c00_013b), Class::Unsigned),
    (constant(c"ompi_mpi_uint16_t", 0x4c00_023c), Class::Unsigned),
    (constant(c"ompi_mpi_uint32_t", 0x4c00_043d), Class::Unsigned),
    (constant(c"ompi_mpi_uint64_t", 0x4c00_083e), Class::Unsigned),
    (constant(c"ompi_mpi_integer", 0x4c00_041b), Class::FortranInteger),
    (constant(c"ompi_mpi_float", 0x4c00_040a), Class::Float),
    (constant(c"ompi_mpi_double", 0x4c00_080b), Class::Float),
    (constant(c"ompi_mpi_real", 0x4c00_041c), Class::Float),
    (constant(c"ompi_mpi_dblprec", 0x4c00_081f), Class::Float),
    (constant(c"ompi_mpi_char", 0x4c00_0101), Class::Other),
    (constant(c"ompi_mpi_packed", 0x4c00_010f), Class::Other),
    (constant(c"ompi_mpi_cplex", 0x4c00_081e), Class::Other),
    (constant(c"ompi_mpi_dblcplex", 0x4c00_1022), Class::Other),
    (constant(c"ompi_mpi_c_float_complex", 0x4c00_0840), Class::Other),
    (constant(c"ompi_mpi_c_double_complex", 0x4c00_1041), Class::Other),
];

pub const OPERATORS: &[(Constant, Op)] = &[
    (constant(c"ompi_mpi_op_sum", 0x5800_0003), Op::Sum),
    (constant(c"ompi_mpi_op_max", 0x5800_0001), Op::Max),
    (constant(c"ompi_mpi_op_min", 0x5800_0002), Op::Min),
    (constant(c"ompi_mpi_op_prod", 0x5800_0004), Op::Product),
    (constant(c"ompi_mpi_op_land", 0x5800_0005), Op::And),
    (constant(c"ompi_mpi_op_band", 0x5800_0006), Op::BitAnd),
    (constant(c"ompi_mpi_op_lor", 0x5800_0007), Op::Or),
    (constant(c"ompi_mpi_op_bor", 0x5800_0008), Op::BitOr),
    (constant(c"ompi_mpi_op_lxor", 0x5800_0009), Op::Xor),
    (constant(c"ompi_mpi_op_bxor", 0x5800_000a), Op::BitXor),
];
