"""Assembles the SPIR-V text that render.py writes. The numbers are those of the SPIR-V specification."""

import struct
from array import array

MAGIC, VERSION = 0x07230203, 0x00010600
OPCODES = {
    "Extension": 10, "ExtInstImport": 11, "ExtInst": 12, "MemoryModel": 14, "EntryPoint": 15, "ExecutionMode": 16,
    "Capability": 17, "TypeVoid": 19, "TypeBool": 20, "TypeInt": 21, "TypeFloat": 22, "TypeVector": 23, "TypeArray": 28,
    "TypeStruct": 30, "TypePointer": 32, "TypeFunction": 33, "ConstantTrue": 41, "ConstantFalse": 42, "Constant": 43,
    "ConstantComposite": 44, "Function": 54, "FunctionEnd": 56, "Variable": 59, "Load": 61, "Store": 62,
    "AccessChain": 65, "Decorate": 71, "MemberDecorate": 72, "CompositeConstruct": 80, "CompositeExtract": 81,
    "ConvertFToU": 109, "ConvertFToS": 110, "ConvertSToF": 111, "ConvertUToF": 112, "UConvert": 113, "SConvert": 114,
    "FConvert": 115, "ConvertUToPtr": 120, "Bitcast": 124, "IAdd": 128, "FAdd": 129, "ISub": 130, "FSub": 131,
    "IMul": 132, "FMul": 133, "UDiv": 134, "FDiv": 136, "UMod": 137, "LogicalEqual": 164,
    "LogicalNotEqual": 165, "LogicalOr": 166, "LogicalAnd": 167, "Select": 169, "IEqual": 170, "INotEqual": 171,
    "ULessThan": 176, "SLessThan": 177, "ULessThanEqual": 178, "SLessThanEqual": 179, "FOrdEqual": 180,
    "FUnordNotEqual": 183, "FOrdLessThan": 184, "FOrdLessThanEqual": 188, "ShiftRightLogical": 194,
    "ShiftRightArithmetic": 195, "ShiftLeftLogical": 196, "BitwiseOr": 197, "BitwiseXor": 198, "BitwiseAnd": 199,
    "BitFieldSExtract": 202, "BitFieldUExtract": 203, "ControlBarrier": 224, "Phi": 245, "LoopMerge": 246,
    "SelectionMerge": 247, "Label": 248, "Branch": 249, "BranchConditional": 250, "Return": 253,
    "GroupNonUniformShuffleXor": 346, "SDot": 4450, "TypeCooperativeMatrixKHR": 4456,
    "CooperativeMatrixLoadKHR": 4457, "CooperativeMatrixStoreKHR": 4458, "CooperativeMatrixMulAddKHR": 4459,
}  # fmt: skip
CAPABILITIES = {
    "Shader": 1, "Float16": 9, "Float64": 10, "Int64": 11, "Int8": 39, "GroupNonUniform": 61,
    "GroupNonUniformShuffle": 65, "StorageBuffer16BitAccess": 4433, "StorageBuffer8BitAccess": 4448,
    "SignedZeroInfNanPreserve": 4466, "VulkanMemoryModel": 5345, "PhysicalStorageBufferAddresses": 5347,
    "DotProductInput4x8BitPacked": 6018, "DotProduct": 6019, "CooperativeMatrixKHR": 6022,
}  # fmt: skip
ENUMERANTS = {
    "PhysicalStorageBuffer64": 5348, "Vulkan": 3, "GLCompute": 5, "LocalSize": 17, "SignedZeroInfNanPreserve": 4461,
    "Input": 1, "Workgroup": 4, "Function": 7, "PushConstant": 9, "PhysicalStorageBuffer": 5349, "Block": 2,
    "BuiltIn": 11, "NonWritable": 24, "Offset": 35, "NumWorkgroups": 24, "WorkgroupId": 26,
    "LocalInvocationIndex": 29, "SubgroupId": 40, "SubgroupLocalInvocationId": 41, "None": 0, "Aligned": 2,
    "MakePointerAvailable": 8, "MakePointerVisible": 16, "NonPrivatePointer": 32, "PackedVectorFormat4x8Bit": 0,
    "MatrixASignedComponentsKHR": 1, "MatrixBSignedComponentsKHR": 2, "MatrixCSignedComponentsKHR": 4,
    "MatrixResultSignedComponentsKHR": 8, "RoundEven": 2, "FAbs": 4,
    "Floor": 8, "Sqrt": 31, "Fma": 50, "UnpackHalf2x16": 62,
}  # fmt: skip
LITERALS = {"%i32": "<i", "%u32": "<I", "%u64": "<Q", "%f32": "<f", "%f64": "<d"}


def assemble(text: str) -> bytes:
    """Raises ValueError for a word that it does not know."""
    words, ids = array("I", [MAGIC, VERSION, 0, 0, 0]), dict[str, int]()
    for line in text.splitlines():
        name, *operands = line.split()
        if name == ";":
            continue
        if name[0] == "%":  # the result comes after its type, if it has one
            result, (_, name, *operands) = name, operands
            operands.insert(0 if name.startswith(("OpType", "OpLabel", "OpExtInstImport")) else 1, result)
        start, known = len(words), CAPABILITIES if name == "OpCapability" else ENUMERANTS
        try:
            words.append(OPCODES[name[2:]])
            for each in operands:
                if each[0] == "%":
                    words.append(ids.setdefault(each, len(ids) + 1))
                elif name == "OpConstant":
                    words.frombytes(
                        struct.pack(LITERALS[operands[0]], float(each) if "f" in operands[0] else int(each))
                    )
                elif each[0] == '"':
                    words.frombytes(each[1:-1].encode() + bytes(4 - (len(each) - 2) % 4))
                else:
                    words.append(int(each) if each.isdigit() else sum(known[flag] for flag in each.split("|")))
        except KeyError as error:
            raise ValueError(f"{error} is unknown in {line!r}") from None
        words[start] |= len(words) - start << 16
    words[3] = len(ids) + 1
    return words.tobytes()
