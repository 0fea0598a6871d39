//! Reads a module's matrix from the tensors that each quantizing tool leaves for it.
//!
//! The tensors say which layout a module has, so a checkpoint may mix them and leave any module out.

use safetensors::Dtype;

use crate::checkpoint::{Checkpoint, Tensor};
use crate::minifloat::E4M3_MAX_CODE;
use crate::{FP8_BLOCK, Format, Matrix, Result};

/// Tensors that change a module's values in ways that are not implemented.
const REFUSED: [&str; 5] = ["qweight", "weight_g_idx", "pre_quant_scale", "svdquant_lora_a", "SCB"];

/// A matrix of a checkpoint.
pub(crate) struct Module<'a, 'n> {
    pub(crate) checkpoint: &'a Checkpoint,
    /// Its name without `.weight`.
    pub(crate) name: &'n str,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
}

impl<'a> Module<'a, '_> {
    /// Its format, found without reading its weights.
    pub(crate) fn format(&self) -> Result<Format> {
        if let Some(tensor) = REFUSED.iter().find_map(|part| self.find(part)) {
            return Err(tensor.error("belongs to a quantization that is not supported"));
        }
        let codes = self.codes()?;
        match codes.dtype {
            Dtype::U8 if self.scale()?.dtype == Dtype::F8_E4M3 => Ok(Format::Nvfp4),
            Dtype::U8 => Ok(Format::Mxfp4),
            Dtype::F8_E4M3 => Ok(match *self.scale()?.dims {
                [] | [_] => Format::Fp8,
                [rows, 1] if rows == 1 || rows == self.rows => Format::Fp8,
                _ => Format::Fp8Blocks,
            }),
            _ => match (codes.float_format()?, self.scale()) {
                (format, Err(_)) => Ok(format),
                (_, Ok(_)) => Err(codes.error("has a scale, but was saved uncompressed")),
            },
        }
    }

    pub(crate) fn matrix(&self) -> Result<Matrix<'a>> {
        let (rows, cols, format) = (self.rows, self.cols, self.format()?);
        let codes = self.codes()?;
        let mut block_scales = Vec::new();
        if !cols.is_multiple_of(format.column_unit()) {
            let cause = format!("is {}, whose blocks do not divide {cols} inputs", format.name());
            return Err(codes.error(cause));
        }
        codes.expect(&[rows, if format.is_fp4() { cols / 2 } else { cols }])?;
        let zero_point = self.find("weight_zero_point");
        if let Some(tensor) = zero_point.filter(|zeros| zeros.bytes.iter().any(|&byte| byte != 0)) {
            return Err(tensor.error("is not zero; asymmetric quantization is not supported"));
        }
        if codes.dtype == Dtype::F8_E4M3 && largest(codes.bytes, 0x7f) > E4M3_MAX_CODE {
            return Err(codes.error("holds NaN"));
        }
        let scales = match format {
            Format::Fp8 => {
                let scale = self.scale()?;
                let scales = finite(&scale)?;
                if scales.len() != 1 && scales.len() != rows {
                    return Err(scale.error(format!("is {:?}, for {rows} rows", scale.dims)));
                }
                scales
            }
            Format::Fp8Blocks => {
                let scale = self.scale()?;
                scale.expect(&[rows.div_ceil(FP8_BLOCK), cols.div_ceil(FP8_BLOCK)])?;
                block_scales = finite(&scale)?.into_iter().flat_map(f32::to_le_bytes).collect();
                vec![1.0]
            }
            Format::Nvfp4 => {
                block_scales = self.byte_scales(format, E4M3_MAX_CODE)?;
                vec![self.global_scale()?]
            }
            Format::Mxfp4 => {
                block_scales = self.byte_scales(format, u8::MAX - 1)?;
                vec![1.0]
            }
            _ => vec![1.0],
        };
        Ok(Matrix::scaled(rows, cols, format, codes.bytes, block_scales, scales))
    }

    fn byte_scales(&self, format: Format, most: u8) -> Result<Vec<u8>> {
        let scale = self.scale()?;
        if !matches!(scale.dtype, Dtype::F8_E4M3 | Dtype::F8_E8M0 | Dtype::U8) {
            return Err(scale.error(format!("is {}; FP4 has scales of one byte", scale.dtype)));
        }
        scale.expect(&[self.rows, self.cols / format.column_unit()])?;
        match largest(scale.bytes, u8::MAX) <= most {
            true => Ok(scale.bytes.to_vec()),
            false => Err(scale.error("holds a scale that is negative or NaN")),
        }
    }

    /// ModelOpt stores the factor, and compressed-tensors the divisor.
    fn global_scale(&self) -> Result<f32> {
        let (tensor, divides) = match self.find("weight_scale_2") {
            Some(tensor) => (tensor, false),
            None => (self.part("weight_global_scale")?, true),
        };
        match finite(&tensor)?[..] {
            [scale] if !divides => Ok(scale),
            [divisor] if divisor.is_normal() => Ok(divisor.recip()),
            _ => Err(tensor.error("must be one number, and not zero")),
        }
    }

    fn codes(&self) -> Result<Tensor<'a>> {
        self.find("weight_packed").map_or_else(|| self.part("weight"), Ok)
    }

    /// Despite its name, `weight_scale_inv` multiplies too.
    fn scale(&self) -> Result<Tensor<'a>> {
        self.find("weight_scale_inv").map_or_else(|| self.part("weight_scale"), Ok)
    }

    fn part(&self, part: &str) -> Result<Tensor<'a>> {
        self.checkpoint.tensor(&format!("{}.{part}", self.name))
    }

    fn find(&self, part: &str) -> Option<Tensor<'a>> {
        self.part(part).ok()
    }
}

fn largest(bytes: &[u8], mask: u8) -> u8 {
    bytes.iter().fold(0, |largest, byte| largest.max(byte & mask))
}

fn finite(tensor: &Tensor) -> Result<Vec<f32>> {
    let values = tensor.as_row()?.values();
    match values.iter().all(|value| value.is_finite()) {
        true => Ok(values),
        false => Err(tensor.error("holds a scale that is not finite")),
    }
}
