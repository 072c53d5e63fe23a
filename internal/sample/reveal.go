package sample

// Reveal is Hot with every key's own name, which may be a secret. A long name is cut short.
func (s *Sampler) Reveal(n int) (hot []HotKey) {
	s.mu.Lock()
	defer s.mu.Unlock()
	keys := s.hot.hottest()
	for _, k := range keys[:min(n, len(keys))] {
		hot = append(hot, HotKey{Name: k.name, DB: k.db, Rate: s.hot[k].rate})
	}
	return hot
}
