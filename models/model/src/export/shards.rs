//! Writes tensors to safetensors files of a bounded size, with an index if there are several.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use terrace_spec::{SINGLE_WEIGHTS, WEIGHTS_INDEX};

use super::staging::{cannot_write, write_json};
use crate::Result;

pub(super) struct Shards<'a> {
    folder: &'a Path,
    limit: usize,
    pending: Vec<(String, Dtype, Vec<usize>, Vec<u8>)>,
    pending_bytes: usize,
    /// The names in each file that is written.
    written: Vec<Vec<String>>,
    total_bytes: usize,
}

impl<'a> Shards<'a> {
    /// A file holds at most `limit` bytes of tensors, unless one tensor is larger.
    pub(super) fn new(folder: &'a Path, limit: usize) -> Self {
        let (pending, written) = (Vec::new(), Vec::new());
        Self { folder, limit, pending, pending_bytes: 0, written, total_bytes: 0 }
    }

    pub(super) fn add(
        &mut self,
        name: String,
        dtype: Dtype,
        dims: &[usize],
        bytes: Vec<u8>,
    ) -> Result<()> {
        if !self.pending.is_empty() && self.pending_bytes + bytes.len() > self.limit {
            self.flush()?;
        }
        self.pending_bytes += bytes.len();
        self.pending.push((name, dtype, dims.to_vec(), bytes));
        Ok(())
    }

    /// Gives the files their names, and returns the bytes of all tensors.
    pub(super) fn finish(mut self) -> Result<usize> {
        self.flush()?;
        let (count, mut map) = (self.written.len(), BTreeMap::new());
        for (index, tensors) in self.written.iter().enumerate() {
            let name = match count {
                1 => SINGLE_WEIGHTS.to_owned(),
                _ => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
            };
            let path = self.folder.join(&name);
            fs::rename(self.unnamed(index), &path).map_err(|error| cannot_write(&path, &error))?;
            map.extend(tensors.iter().map(|tensor| (tensor, name.clone())));
        }
        if count > 1 {
            let index = json!({"metadata": {"total_size": self.total_bytes}, "weight_map": map});
            write_json(&self.folder.join(WEIGHTS_INDEX), &index)?;
        }
        Ok(self.total_bytes)
    }

    fn unnamed(&self, index: usize) -> PathBuf {
        self.folder.join(format!("{index}.safetensors"))
    }

    fn flush(&mut self) -> Result<()> {
        let path = self.unnamed(self.written.len());
        let failed = |error: &dyn std::fmt::Display| cannot_write(&path, error);
        // safetensors makes a file that only its owner can read, so this one shows what is usual.
        let usual = fs::File::create(&path).and_then(|file| file.metadata());
        let usual = usual.map_err(|error| failed(&error))?.permissions();
        let views = self.pending.iter().map(|(name, dtype, dims, bytes)| {
            (name, TensorView::new(*dtype, dims.clone(), bytes).expect("a tensor fits its shape"))
        });
        let metadata = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        safetensors::serialize_to_file(views, Some(metadata), &path).map_err(|e| failed(&e))?;
        fs::set_permissions(&path, usual).map_err(|error| failed(&error))?;
        self.written.push(self.pending.drain(..).map(|(name, ..)| name).collect());
        self.total_bytes += std::mem::take(&mut self.pending_bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Checkpoint;

    #[test]
    fn a_large_model_is_sharded_and_found_through_its_index() {
        let (folder, sizes) = (tempfile::tempdir().unwrap(), [300, 40, 60, 1]);
        let mut shards = Shards::new(folder.path(), 100);
        for size in sizes {
            shards.add(format!("t{size}"), Dtype::U8, &[size], vec![size as u8; size]).unwrap();
        }
        assert_eq!(shards.finish().unwrap(), 401);
        let files = terrace_spec::weight_files(folder.path()).unwrap();
        assert_eq!(files.last().unwrap(), "model-00003-of-00003.safetensors");
        assert_eq!(folder.path().read_dir().unwrap().count(), 4);
        let checkpoint = Checkpoint::open(folder.path()).unwrap();
        for size in sizes {
            assert_eq!(
                checkpoint.tensor(&format!("t{size}")).unwrap().bytes,
                vec![size as u8; size]
            );
        }
    }
}
