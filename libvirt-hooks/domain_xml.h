#pragma once

// Ark's disks in libvirt's domain XML, and the names that Ark derives from libvirt's.

#include <optional>
#include <string>
#include <vector>

#include "libvirt-hooks/xml.h"

namespace ark::virt {

struct ArkDisk {
  Element element;
  std::string target;  // "vda".
  std::string name;    // VOLUME, or VOLUME@WHEN.
  std::string ark_dir;
  bool writable = false;
  bool vhost_user = false;
};

// If its <source> is an export of a gateway's socket, or a socket of `ark vhost-user`. Also for a
// <backingStore> or a <mirror>.
std::optional<ArkDisk> AsArkDisk(const Element& disk);
std::vector<ArkDisk> ArkDisksOf(const Element& domain);
// The writable ones of one cluster: those that make up the guest's history.
std::vector<ArkDisk> GuestDisksOf(const Element& domain, const std::string& ark_dir);
std::vector<std::string> NamesOf(const std::vector<ArkDisk>& disks);
// The other disks that the guest can write.
std::vector<Element> ForeignDisksOf(const Element& domain, const std::string& ark_dir);
bool SameFolder(const std::string& one, const std::string& other);

// Gives a <disk> the volume or point `name` as its source, and the settings that suit Ark. An
// `iothread` of zero means none.
void PointAtArk(const Element& disk, const std::string& name, const std::string& ark_dir,
                unsigned iothread);
// For a new <disk>, which `ark vhost-user` is to serve.
void PointAtVhostUser(const Element& disk, const std::string& name, const std::string& ark_dir);
void RenameSource(const Element& disk, const std::string& name);

// Turns a definition into one that can run beside its original, with nothing writable shared but
// the Ark disks, which are the caller's to rename. Returns what had to be left out.
std::vector<std::string> MakeSeparate(const Element& domain, const std::string& name,
                                      const std::string& ark_dir, bool connected);

// libvirt's names are nearly any text. These return it if it is a valid name with room for a
// suffix, and otherwise its tame characters and a hash.
std::string ArkNameOf(const std::string& text);
std::string SnapshotNameOf(const std::string& text);

}  // namespace ark::virt
